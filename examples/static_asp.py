"""Paddle 2.2's sparsity workflow: record a program, prune it, and train with the zeros held."""

import numpy as np

import oarlock as paddle
from oarlock.static import sparsity

paddle.enable_static()
main, startup = paddle.static.Program(), paddle.static.Program()
with paddle.static.program_guard(main, startup):
    x = paddle.static.data(name="data", shape=[None, 128])
    label = paddle.static.data(name="label", shape=[None, 10])
    h = paddle.static.nn.fc(x=x, num_flatten_dims=-1, size=32, name="need_sparse_fc")
    h = paddle.static.nn.fc(x=h, num_flatten_dims=-1, size=32, name="need_dense_fc")
    out = paddle.static.nn.fc(x=h, num_flatten_dims=-1, size=10)
    loss = paddle.mean(paddle.nn.functional.square_error_cost(out, label))
    sparsity.set_excluded_layers(main, ["need_dense_fc"])
    optimizer = paddle.static.amp.decorate(paddle.optimizer.SGD(learning_rate=0.1))
    sparsity.decorate(optimizer).minimize(loss, startup)

exe = paddle.static.Executor(paddle.set_device(paddle.device.get_device()))
exe.run(startup)
sparsity.prune_model(main, n=2, m=4, mask_algo="mask_2d_best")

inputs = np.random.default_rng(0).standard_normal((256, 128), np.float32)
feed = {"data": inputs, "label": inputs[:, :10]}
losses = [float(exe.run(main, feed=feed, fetch_list=[loss])[0]) for _ in range(200)]

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
for name in ("need_sparse_fc.w_0", "need_dense_fc.w_0"):
    print(f"{name}: density {sparsity.calculate_density(main.var(name))}")
