from oarlock_pytest.suites import StartupStrategySuite


class TestCollective(StartupStrategySuite):
    strategy = "collective"


class TestParameterServer(StartupStrategySuite):
    strategy, workers, servers = "ps", 1, 1
