from oarlock_pytest.suites import BackendSuite


class TestCpu(BackendSuite):
    device = "cpu"
    dtypes = ("float32", "float16", "int64", "bool")
