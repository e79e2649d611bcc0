import pytest
import torch

from replica.model.sampler import sample
from replica.sequence import FAILED, Sampling, Sequence

PROBABILITIES = torch.tensor([0.15, 0.5, 0.0, 0.05, 0.3])
LOGITS = PROBABILITIES.log().clamp(min=-1e9)
DRAWS = 10_000


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, PROBABILITIES),
        (0.5, 1, PROBABILITIES**2),
        (2, 1, PROBABILITIES**0.5),
        (1, 0.7, torch.tensor([0, 0.5, 0, 0, 0.3])),
        (2, 0.7, torch.tensor([0.15, 0.5, 0, 0, 0.3]) ** 0.5),
        (1, 1e-60, torch.tensor([0, 1, 0, 0, 0])),
        (1e-60, 1, torch.tensor([0, 1, 0, 0, 0])),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(temperature, top_p, weights, device):
    sequences = [  # over seeds and over positions
        Sequence([0] * (draw % 100), 1, Sampling(temperature, top_p, seed=draw // 100))
        for draw in range(DRAWS)
    ]
    tokens = sample(LOGITS.repeat(DRAWS, 1).to(device), sequences)
    share, expected = torch.tensor(tokens).bincount(minlength=5) / DRAWS, weights / weights.sum()
    standard_error = (expected * (1 - expected) / DRAWS).sqrt()
    assert ((share - expected).abs() <= 4 * standard_error).all()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_fails_alone(temperature, bad, device):
    logits = torch.tensor([[99, 0], [bad, 0], [0, 99]], device=device)
    assert sample(logits, [Sequence([0], 1, Sampling(temperature))] * 3) == [0, FAILED, 1]


def test_a_draw_does_not_depend_on_the_settings_of_its_neighbours(device):
    settings = [(1, 1), (0, 1), (2, 0.7), (0.5, 0.9)] * 25
    sequences = [Sequence([0], 1, Sampling(*each, seed)) for seed, each in enumerate(settings)]
    logits = LOGITS.repeat(len(sequences), 1).to(device)
    assert sample(logits, sequences) == [sample(logits[:1], [each])[0] for each in sequences]
