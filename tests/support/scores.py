"""Apart from the tests that use it, so that stubs need not import torchmetrics as those do."""


def macro_f1(output, target):
    predicted = output.argmax(1)
    both, either = (
        (lambda c: (predicted == c) & (target == c)),
        (lambda c: (predicted == c).sum() + (target == c).sum()),
    )
    return sum(2 * both(c).sum().item() / either(c).item() for c in range(3)) / 3
