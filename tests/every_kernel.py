"""Work that reaches every native kernel, at sizes that fill no vector or tile."""

import numpy as np

import oarlock
from helpers import normal, run_as_plan
from int8_cases import Int8Layer
from oarlock import nn
from oarlock.extension.ops import find_op
from oarlock.extension.recurrent import recurrence
from oarlock.extension.sparsity import NMPattern, PackedWeight
from oarlock.incubate import asp
from oarlock.nn import functional as F

INT8_WEIGHTS = {"dense": (70, 45), "2:4": (37, 22, 1, 1), "paired": (37, 22, 2, 3)}


def _training_under_a_mask(layer, x, place):
    (mask,) = asp.prune_model(layer, mask_algo="mask_2d_greedy").values()
    weight, mask, first = layer.weight, oarlock.to_tensor(mask != 0), layer.weight.numpy()

    def step(x, noise):
        x.stop_gradient = False
        by_x, by_weight = oarlock.grad(layer(x).square().mean(), [x, weight])
        with oarlock.no_grad():
            oarlock.assign(oarlock.where(mask, weight - by_weight + noise, 0), weight)
        return [by_x]

    noise = normal(*weight.shape)
    eager = [*step(oarlock.to_tensor(x), oarlock.to_tensor(noise)), weight.numpy()]
    oarlock.extension.devices.storage_of(weight).replace(place(first))
    return zip([*run_as_plan(step, place(x), place(noise)), weight.numpy()], eager, strict=True)


def _sparse_pairs(place):
    """Whole numbers, so that rounding to bfloat16 gives the same for any order of the sums."""
    x, values = np.round(normal(13, 36)), np.round(normal(36, 45)) * (np.arange(36) % 4 % 3 == 0)[:, None]
    weight = oarlock.create_parameter(values.shape, "float32")
    oarlock.extension.devices.storage_of(weight).replace(place(values))

    def step(x):
        result = x @ weight.astype("bfloat16")
        with oarlock.no_grad():
            oarlock.assign(-weight, weight)
        return [result.astype("float32")]

    return run_as_plan(step, place(x.astype(oarlock.bfloat16)))[0], x @ values


def use_every_kernel(place=lambda array: array, row_counts=(1, 3, 7, 17, 130)):
    """Pairs of compiled and eager results. `place(array)` is what is fed or held instead of `array`."""
    sparse, dense = nn.Linear(70, 45), nn.Linear(45, 37)
    convolutions = nn.Sequential(
        nn.Conv2D(3, 8, 3, padding=1),
        nn.Conv2D(8, 21, 2, stride=2),
        nn.MaxPool2D(3, 2, 1),
        nn.Conv2D(21, 21, 3, padding=1, groups=21),
        nn.ReLU(),
    )
    asp.prune_model(sparse)
    asp.prune_model(convolutions[1])
    for parameter in nn.LayerList([sparse, dense, convolutions]).parameters():
        oarlock.extension.devices.storage_of(parameter).replace(place(parameter.numpy()))

    def classifying(x, labels):
        x.stop_gradient = False
        out = dense(oarlock.tanh(sparse(x)))
        gradients = oarlock.grad(F.cross_entropy(out, labels), [x, *dense.parameters()])
        return [out, *gradients, x[:, labels], oarlock.concat([x[:, 3:], out], 1), x.max(1)]

    def convolving(images):
        images.stop_gradient = False
        features = convolutions(images)
        gradients = oarlock.grad(features.square().sum(), [images, *convolutions.parameters()])
        return [features @ features.transpose([0, 1, 3, 2]), features.transpose([1, 0, 2, 3]), *gradients]

    def updating(rows, ids):
        table = oarlock.zeros([37, 13])
        totals, first = oarlock.autograd.RowSparseTensor(ids, rows, table.shape).row_totals()
        return [totals, first.astype("float32"), oarlock.index_add(table.T, ids, 1, rows.T)]

    def packed(x):
        return [
            find_op("oarlock.packed_linear")(x, *operands, keep=2, m=m, axis=0, paired=False, shape=(70, 45))
            for m, operands in packings.items()
        ]

    packings = {}
    for m in (4, 6):
        weight = sparse.weight.numpy() * (np.arange(70) % m < 2)[:, None]
        parts = PackedWeight.pack(weight, NMPattern(2, m))
        packings[m] = [oarlock.to_tensor(parts.values), oarlock.to_tensor(parts.indices)]
        for operand in packings[m]:
            oarlock.extension.devices.storage_of(operand).replace(place(operand.numpy()))

    def moving_narrow_elements(x, ids):
        return [part for one in (x, x.astype("int16")) for part in (one.T, one[:, 2:], one[ids])]

    def attending(q, k, mask):
        return [F.scaled_dot_product_attention(q, k, k, mask)]

    def attending_in_training(q, k, mask):
        q.stop_gradient = k.stop_gradient = False
        words = [(one.sum(-1, keepdim=True) > 0).astype("int32") * 10**9 for one in (q, k)]
        result = find_op("oarlock.dropped_attention")(
            q, k, k, words[0], words[1][0, :, 0], mask, scale=0.3, p=0.5
        )
        return [result, *oarlock.grad(result.square().sum(), [q, k]), (F.dropout(q, 1e-12) - q).abs()]

    def in_groups(images, narrow, wide):
        images.stop_gradient = narrow.stop_gradient = wide.stop_gradient = False
        result = F.conv2d(F.conv2d(images, narrow, groups=3), wide, groups=2)
        result = F.adaptive_avg_pool2d(F.avg_pool2d(images, 3, 2, 1), 2).sum() + result[..., ::2].sin().sum()
        return oarlock.grad(result, [images, narrow, wide])

    def enlarging(images):
        images.stop_gradient = False
        grown = F.interpolate(transposed(images), [9, 23], mode="bicubic")
        joined = oarlock.concat([grown, F.interpolate(images, [9, 23])], 1)
        narrow = F.interpolate(images, [2, 3], mode="bilinear", antialias=True)
        return [narrow, after_join(joined), *oarlock.grad(grown.square().sum(), [images])]

    def picking(x, ids):
        scattered = find_op("scatter")(x, x[ids, ids] * 2, ids, ids - 7, axis=0, wraps=True)
        return [scattered, x[::-1, 1::3], x.cumsum(0), x.cumsum(1)]

    transposed, after_join = nn.Conv2DTranspose(4, 21, (3, 2), 2, 1), nn.Conv2D(25, 2, 3, padding=1)

    def recurring(x, weight, bias, h):
        return recurrence(x, weight, bias, h, gates="h", reverse=True)

    def pooling(images):
        images.stop_gradient = False
        pooled = F.max_pool2d(images, 2)
        return [one.astype("float32") for one in (pooled, *oarlock.grad(pooled, images, pooled.detach()))]

    def in_16_bits(x):
        return [(x.astype("bfloat16") * 3).astype("float32")]

    def in_pairs(x, images, filters):
        x, images, filters = (one.astype("float32") for one in (x, images, filters))
        weight = dense.weight.astype("bfloat16").astype("float32")
        geometry = {"stride": (1, 1), "dilation": (1, 1), "padding": (1, 1, 1, 1), "groups": 1}
        by_filters = find_op("conv2d_weight_grad")(images, images, window=(3, 3), **geometry)
        products = [oarlock.matmul(x, x, flag, not flag) for flag in (False, True)]
        return [*products, x @ weight, F.conv2d(images, filters), by_filters]

    quantized = [Int8Layer(pattern, *shape, place=place) for pattern, shape in INT8_WEIGHTS.items()]

    def in_int8(images):
        return [one(images if one.weight.ndim > 2 else images[:, :, 0]) for one in quantized]

    def with_zero_points(levels):
        zero, bytes_ = oarlock.to_tensor(np.uint8(9)), small.view("uint8")
        matrix, filters = map(oarlock.to_tensor, (bytes_.T.copy(), np.resize(bytes_, (70, 3, 2, 3))))
        product, geometry = (
            find_op("quant.integer_matmul"),
            {"stride": (2, 1), "dilation": (1, 1), "groups": 1},
        )
        sums = find_op("quant.integer_conv2d")(levels, zero, filters, zero, padding=(1, 0, 0, 2), **geometry)
        return [
            find_op("quant.saturate")(sums.astype("float32") / 4096, zero).astype("float32"),
            *(product(levels, zero, other, zero, transpose_y=False) for other in (matrix, levels)),
        ]

    small = np.arange(37 * 21).astype("int8").reshape(37, 21)
    cases = [(packed, normal(5, 70)), (moving_narrow_elements, small, np.arange(5) * 7)]
    cases += [
        (attending, normal(2, 53, 2, 13), normal(2, 21, 2, 13), normal(53, 21)),
        (in_16_bits, normal(37)),
    ]
    halves = (normal(*shape).astype(oarlock.bfloat16) for shape in [(7, 45), (3, 6, 5, 7), (5, 6, 2, 2)])
    cases += [(in_pairs, *halves), (pooling, normal(2, 19, 5, 7).astype(oarlock.bfloat16))]
    cases += [(attending_in_training, normal(2, 67, 13), normal(2, 21, 13), normal(67, 21))]
    cases += [(in_groups, normal(2, 6, 5, 7), normal(6, 2, 2, 2) / 4, normal(38, 3, 1, 1) / 4)]
    cases += [(in_int8, normal(2, 22, 5, 70)), (convolving, normal(3, 3, 11, 38))]
    cases += [(enlarging, normal(2, 4, 3, 7)), (picking, normal(5, 7), np.array([4, 0, 2]))]
    cases += [(classifying, normal(rows, 70), np.arange(rows) % 37) for rows in row_counts]
    cases += [(updating, normal(rows, 13), np.arange(rows) * 6 % 37) for rows in row_counts]
    cases += [(with_zero_points, np.resize(small, (2, 3, 21, 21)).view("uint8"))]
    cases += [(recurring, normal(3, n, 13), normal(13, 13) / 4, normal(13), normal(n, 13)) for n in (1, 67)]
    for function, *arrays in cases:
        eager = function(*map(oarlock.to_tensor, arrays))
        yield from zip(run_as_plan(function, *map(place, arrays)), eager, strict=True)

    yield _sparse_pairs(place)
    for layer, x in [(nn.Linear(70, 45), normal(rows, 70)) for rows in (3, 131, 2 * row_counts[-1])] + [
        (nn.Conv2D(8, 21, 2, padding=1), normal(2, 8, 3, 5))
    ]:
        yield from _training_under_a_mask(layer, x, place)

    table, rows, ids = oarlock.zeros([5, 13]), normal(3, 13), np.array([4, 0, 2])
    storage = oarlock.extension.devices.storage_of(table)
    storage.array, storage.exclusive = place(table.numpy()), True
    run_as_plan(lambda rows, ids: oarlock.extension.assign_rows(table, ids, rows), place(rows), place(ids))
    yield table.numpy()[ids], rows
