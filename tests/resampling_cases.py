"""Interpolations and transposed convolutions that read the same in oarlock and in Paddle."""

from api_cases import calling

IMAGE = (2, 3, 7, 5)
CASES = {}


def call(name, shapes, **options):
    label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
    CASES[label] = (calling(f"F.{name}", **options), shapes)


for mode in ("nearest", "bilinear", "bicubic"):
    for target in ({"size": [3, 11]}, {"scale_factor": 2}, {"scale_factor": [0.7, 1.3]}, {"size": [1, 5]}):
        call("interpolate", [IMAGE], mode=mode, **target)
    call("interpolate", [IMAGE], mode=mode, scale_factor=[1.5, 2], data_format="NHWC")
for mode in ("bilinear", "bicubic"):
    for options in ({"align_corners": True}, {"antialias": True}, {"align_corners": True, "antialias": True}):
        call("interpolate", [IMAGE], mode=mode, size=[3, 8], **options)
call("interpolate", [IMAGE], mode="bilinear", scale_factor=1.1)
call("interpolate", [IMAGE], mode="bilinear", scale_factor=1.5, align_mode=1)
call("interpolate", [IMAGE], mode="bilinear", scale_factor=1.5, recompute_scale_factor=True)
call("interpolate", [IMAGE], mode="area", size=[3, 2])
call("interpolate", [(2, 3, 7)], mode="linear", size=[12])
call("interpolate", [(2, 7, 3)], mode="linear", scale_factor=0.5, align_corners=True, data_format="NWC")
call("interpolate", [(1, 2, 3, 4, 5)], mode="trilinear", size=[5, 3, 7])
call("interpolate", [(1, 2, 3, 4, 5)], mode="nearest", scale_factor=2)
call("upsample", [IMAGE], size=[9, 9], mode="bilinear")

for options in [
    {},
    {"stride": 2},
    {"stride": [3, 2], "padding": 1, "output_padding": [2, 1]},
    {"stride": 2, "padding": [1, 0, 0, 2], "dilation": [2, 3]},
    {"stride": 2, "output_padding": 1},
    {"padding": [3, 1], "dilation": 2},
    {"stride": 3, "padding": "SAME"},
    {"stride": 4, "padding": "VALID"},
]:
    call("conv2d_transpose", [IMAGE, (3, 4, 3, 2), (4,)], **options)
call("conv2d_transpose", [(2, 4, 3, 3), (4, 3, 2, 2), (6,)], stride=2, groups=2)
call("conv2d_transpose", [(2, 4, 3, 3), (3, 1, 4, 4)], stride=2, padding=1, groups=3, data_format="NHWC")
call("conv1d_transpose", [(2, 3, 7), (3, 2, 8), (2,)], stride=4, padding=2)
call("conv1d_transpose", [(2, 5, 4), (4, 1, 3)], stride=2, groups=2, dilation=2, data_format="NLC")
CASES["output_size"] = (
    lambda p, x, w: p.nn.functional.conv2d_transpose(
        x, w, stride=2, output_size=[2 * x.shape[2] + 2, 2 * x.shape[3]]
    ),
    [IMAGE, (3, 2, 3, 2)],
)
