"""How near our result must be."""

from pypto_moe.tools.workloads.accuracy import STOCK_FFN_TOLERANCE, row_error

W8A8_TOLERANCE = 0.05  # transformers does not quantise activations


def assert_close(ours, stock, block, x):
    assert ours.dtype == stock.dtype
    assert row_error(ours, stock) < STOCK_FFN_TOLERANCE
    assert row_error(ours, block(x[None].float())[0]) < W8A8_TOLERANCE
