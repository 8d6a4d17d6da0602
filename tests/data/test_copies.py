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


class OpenedByWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.x[row], 0


def open_in_worker(worker):
    torch.utils.data.get_worker_info().dataset.x = torch.tensor([[1.0], [2], [1], [3]])


@pytest.mark.filterwarnings("ignore:This (DataLoader|process)")
def test_a_worker_prepares_the_users_own_dataset():
    loader = torch.utils.data.DataLoader(OpenedByWorker(), 2, num_workers=1, worker_init_fn=open_in_worker)
    assert copies.blocks(read(loader)).tolist() == [0, 1, 0, 2]
