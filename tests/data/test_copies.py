"""Copies are told from inputs that recur by chance, without holding a streamed table in memory."""

import pytest
import torch

from pyro_rfvi.data import copies, inputs, read


@pytest.mark.parametrize("max_cells", [1, 900, 2**23])
@pytest.mark.parametrize("has_amount", [False, True])
def test_a_table_is_read_a_few_columns_at_a_time(max_cells, has_amount, monkeypatch):
    """16 inputs recur by chance among 400 rows of four coins. With an amount as well, they are copies."""
    x, sizes, collect = torch.randint(2, (400, 4)).float(), [], inputs.collect
    x = torch.cat([x, (torch.arange(400.0) % 2 + x @ torch.randn(4))[:, None]], 1) if has_amount else x
    data = read([(row, index % 2) for index, row in enumerate(x)])
    monkeypatch.setattr(copies, "MAX_CELLS", max_cells)
    monkeypatch.setattr(inputs, "collect", lambda parts: sizes.append((table := collect(parts)).numel()) or table)
    assert len(copies.blocks(data).unique()) == (len(x.unique(dim=0)) if has_amount else 400)
    assert 0 < max(sizes) <= max(max_cells, 400)


def test_augmented_copies_are_found_across_batches():
    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return 150

        def __getitem__(self, row):
            return row % 70 + torch.randn(3), 0

    assert copies.blocks(read(Jittered())).tolist() == [row % 70 for row in range(150)]
