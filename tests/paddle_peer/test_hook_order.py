"""The order in which hooks fire in a backward pass."""

import pytest

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("uses", ["abc", "abca", "abb", "baab"])
def test_reduce_hooks_fire_between_the_gradient_hooks(uses, compare):
    def script(p):
        calls, leaves = [], {name: p.to_tensor([2.0], stop_gradient=False) for name in "abc"}
        for name, leaf in leaves.items():
            register = getattr(leaf, "register_reduce_hook", None) or leaf._register_backward_hook
            register(lambda name=name, leaf=leaf: calls.append(f"reduce {name} {leaf.grad.item()}"))
            leaf.register_hook(lambda grad, name=name: calls.append(f"gradient {name}"))
        hidden = p.ones([1])
        for index, name in enumerate(uses):
            # The hook is one op away from the leaf, since Paddle visits an op's inputs breadth-first.
            hidden = hidden * leaves[name]
            hidden.register_hook(lambda grad, index=index: calls.append(f"hidden {index}"))
            hidden = hidden * 3
        hidden.backward()
        return calls

    compare(script)
