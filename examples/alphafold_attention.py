"""AlphaFold's gated attention along the rows of an alignment, with its two biases.

The mask bias differs between sequences, and the pair bias between heads and residues. Their sum
would be as large as the scores, and is never built.
"""

import torch

import tilewright as tw

SEQUENCES, RESIDUES, HEADS, HEAD_SIZE = 32, 128, 4, 32
CHANNELS = HEADS * HEAD_SIZE

apply_gate = tw.fuse(lambda attended, gate: attended * tw.sigmoid(gate))


def project(msa: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """q, k, v and the gate, each a view [batch, sequences, heads, residues, d]."""
    together: torch.Tensor = tw.linear(msa, weights)
    return tuple(together.unflatten(-1, (4, HEADS, HEAD_SIZE)).transpose(2, 4).unbind(3))


def main() -> None:
    torch.manual_seed(0)
    msa = torch.randn(1, SEQUENCES, RESIDUES, CHANNELS)
    q, k, v, gate = project(msa, torch.randn(4 * CHANNELS, CHANNELS) / CHANNELS**0.5)
    mask_bias = -1e9 * (torch.rand(1, SEQUENCES, 1, 1, RESIDUES) < 0.1)
    pair_bias = torch.randn(1, 1, HEADS, RESIDUES, RESIDUES)

    out = apply_gate(tw.attention(q, k, v, bias=[mask_bias, pair_bias]), gate)

    scores = q @ k.mT / HEAD_SIZE**0.5 + mask_bias + pair_bias
    same = torch.allclose(out, scores.softmax(-1) @ v * gate.sigmoid(), atol=1e-5)
    print(f"The result, {list(out.shape)},", "matches" if same else "differs from", "PyTorch.")


if __name__ == "__main__":
    main()
