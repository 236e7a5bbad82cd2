"""Each scheduler, as a function of the `lr` module."""

SCHEDULERS = {
    "noam": lambda lr: lr.NoamDecay(64, 4, 2.0),
    "piecewise": lambda lr: lr.PiecewiseDecay([2, 5], [0.5, 0.2, 0.1]),
    "natural": lambda lr: lr.NaturalExpDecay(0.5, 0.2),
    "inverse": lambda lr: lr.InverseTimeDecay(0.5, 0.2),
    "exponential": lambda lr: lr.ExponentialDecay(0.5, 0.8, last_epoch=2),
    "polynomial": lambda lr: lr.PolynomialDecay(0.5, 6, 0.01, 2.0),
    "polynomial cycle": lambda lr: lr.PolynomialDecay(0.5, 4, cycle=True),
    "warm-up": lambda lr: lr.LinearWarmup(0.4, 3, 0.0, 0.5),
    "warm-up and cosine": lambda lr: lr.LinearWarmup(lr.CosineAnnealingDecay(0.5, 8), 3, 0.1, 0.5),
    "multi-step": lambda lr: lr.MultiStepDecay(0.5, [2, 7], 0.3),
    "step": lambda lr: lr.StepDecay(0.5, 3, 0.3),
    "lambda": lambda lr: lr.LambdaDecay(0.5, lambda epoch: 1 / (epoch + 2)),
    "multiplicative": lambda lr: lr.MultiplicativeDecay(0.5, lambda epoch: epoch / (epoch + 1)),
    "cosine": lambda lr: lr.CosineAnnealingDecay(0.5, 5, 0.1),
    "restarts": lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 2, 2, 0.1),
    "even restarts": lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 3),
    "linear": lambda lr: lr.LinearLR(0.5, 6, 0.2, 0.9),
    "one cycle": lambda lr: lr.OneCycleLR(0.5, 14),
    "three phases": lambda lr: lr.OneCycleLR(0.5, 14, anneal_strategy="linear", three_phase=True),
}


def rates(scheduler, steps=13):
    return [float(scheduler()), *(float(scheduler.step() or scheduler()) for _ in range(steps))]
