"""The shipped plugins pass the suites that a stranger's would. CUDA and MPI do so in their folders."""

import numpy as np

from oarlock_pytest.suites import (
    BackendSuite,
    MaskAlgorithmSuite,
    MetricSuite,
    RecipeSuite,
    StartupStrategySuite,
)


class TestCpu(BackendSuite):
    device = "cpu"
    dtypes = ("float32", "float16", "int64", "bool")


class TestMask1d(MaskAlgorithmSuite):
    algorithm = "mask_1d"


class TestMask2dGreedy(MaskAlgorithmSuite):
    algorithm = "mask_2d_greedy"


class TestMask2dBest(MaskAlgorithmSuite):
    algorithm = "mask_2d_best"


class TestWanda(MaskAlgorithmSuite):
    algorithm = "wanda"


class TestSparseGpt(MaskAlgorithmSuite):
    algorithm = "sparsegpt"


class TestInt8(RecipeSuite):
    recipe = "int8"


class TestSparseInt8(RecipeSuite):
    recipe = "2:4-int8"


class TestPairedInt8(RecipeSuite):
    recipe = "paired-int8"


class TestTopChoice(MetricSuite):
    metric = "top-choice"


class TestAccuracy(MetricSuite):
    metric = "accuracy"


class TestCosine(MetricSuite):
    metric = "cosine"


class TestRelativeError(MetricSuite):
    metric = "relative-error"


class TestPerplexity(MetricSuite):
    metric = "perplexity"

    def example(self, random):
        ids = random.integers(20, size=random.integers(2, 12))
        logits = random.standard_normal((len(ids), 20)) + 3 * np.eye(20)[np.roll(ids, -1)]
        return logits.astype("float32"), {"input_ids": ids}


class TestSpearman(MetricSuite):
    metric = "spearman"

    def example(self, random):
        label = random.standard_normal(())
        return np.float32([label + random.standard_normal() / 3]), {"labels": np.array(label)}


class TestSingle(StartupStrategySuite):
    strategy = "single"


class TestInfer(StartupStrategySuite):
    strategy, loads = "infer", False


class TestFineTuning(StartupStrategySuite):
    strategy = "finetune"
