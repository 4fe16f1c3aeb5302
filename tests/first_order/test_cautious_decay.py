"""Cautious decay, against the paper's formula around a step without decay."""

import pytest

import fastopt
from tests.support import assert_close, clones, give_gradients, parameters, through_disk, tolerance_for, train


@pytest.mark.parametrize(
    ("cls", "options"), [(fastopt.AdamW, {}), (fastopt.AdamW, {"amsgrad": True, "maximize": True}), (fastopt.Muon, {})]
)
@pytest.mark.parametrize("as_a_key", [False, True], ids=["keyword", "key"])
def test_an_element_decays_only_where_the_step_moves_it_toward_zero(cls, options, as_a_key, backend):
    params, usual = parameters(), parameters()
    groups = [{"params": params, "cautious_wd": True}, {"params": usual}] if as_a_key else params
    optimizer = cls(groups, lr=0.1, weight_decay=0.5, cautious_wd=not as_a_key, **options, backend=backend)
    plain = cls(twins := clones(params), lr=0.1, weight_decay=0, **options, backend=backend)
    for step in range(3):
        before, usual_before = clones(params), clones(usual)
        for twin in twins:
            twin.data.zero_()
        moves = clones(train(plain, twins, 1, step))
        give_gradients(usual, step)
        train(optimizer, params, 1, step)
        expected = [old + move - 0.05 * old * (move * old <= 0) for old, move in zip(before, moves)]
        assert_close(params, expected)
        assert_close(usual, [0.95 * old + move for old, move in zip(usual_before, moves)] if as_a_key else usual_before)


@pytest.mark.parametrize("cls", [fastopt.AdamW, fastopt.Muon])
def test_it_adds_no_key_unless_it_is_on_and_is_resumed(cls):
    (params, twins), rates = (parameters(), parameters()), {"lr": 0.1, "weight_decay": 0.5}
    resumed, optimizer = cls(twins, **rates), cls(params, **rates, cautious_wd=True, backend="reference")
    assert "cautious_wd" not in resumed.param_groups[0]
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert_close(train(resumed, twins, 2), train(optimizer, params, 2), tolerance_for(cls, "triton"))


def test_it_is_refused_with_an_l2_penalty():
    with pytest.raises(ValueError, match="decoupled"):
        fastopt.AdamW([{"params": parameters(), "decoupled_weight_decay": False}], cautious_wd=True)
