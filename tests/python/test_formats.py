"""The block formats, against the `gguf` package and ggml's own quantiser."""

import ctypes

import gguf
import llama_cpp
import numpy as np
import pytest

import tilewright as tw

FORMATS = ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "iq4_xs", "mxfp4"]
every_format = pytest.mark.parametrize("name", FORMATS)


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def quantised_by_ggml(values, name):
    data = np.empty(gguf.quant_shape_to_byte_shape(values.shape, ggml_type(name)), np.uint8)
    quantise = ctypes.CDLL(llama_cpp.llama_cpp._lib._name).ggml_quantize_chunk
    quantise.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    quantise(ggml_type(name), values.ctypes.data, data.ctypes.data, 0, *values.shape, None)
    return data


@every_format
def test_any_bytes_decode_as_in_gguf(name):
    shape = gguf.quant_shape_to_byte_shape((37, 1280), ggml_type(name))
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, ggml_type(name))
    blocks = tw.Quantized(data, name)
    assert blocks.shape == expected.shape
    np.testing.assert_array_equal(tw.cast(blocks, "float32"), expected)
    np.testing.assert_array_equal(tw.cast(tw.pack(blocks), "float32"), expected)
    np.testing.assert_array_equal(tw.cast(tw.pack(blocks), name).data, data)


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(0, 0.02, shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    "positive": lambda rng, shape: rng.uniform(1, 2, shape),
    "negative": lambda rng, shape: rng.normal(-3, 1, shape),
    "sparse": lambda rng, shape: rng.normal(0, 1, shape) * (rng.random(shape) < 0.2),
    "uneven": lambda rng, shape: (
        rng.normal(0, 1, shape) * rng.lognormal(0, 1, shape[1] // 32).repeat(32)
    ),
    "small": lambda rng, shape: rng.normal(0, 1e-3, shape),
}


@every_format
def test_encoding_is_within_3_percent_of_ggml(name):
    for kind, draw in DISTRIBUTIONS.items():
        values = draw(np.random.default_rng(0), (32, 1024)).astype(np.float32)
        ours, theirs = (
            np.linalg.norm(gguf.dequantize(data, ggml_type(name)) - values)
            for data in (tw.cast(values, name).data, quantised_by_ggml(values, name))
        )
        assert ours <= 1.03 * theirs, kind


@every_format
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_does_not_become_finite(name, value):
    values = np.ones((2, 256), np.float32)
    values[0, 77] = value
    decoded = tw.cast(tw.cast(values, name), "float32")
    assert not np.isfinite(decoded[0, 77])
    product = tw.linear(np.full(256, 1e-3, np.float32), tw.cast(values, name))
    assert np.isfinite(product).tolist() == [False, True]
    np.testing.assert_allclose(decoded[1], 1, rtol=0.01)


@every_format
def test_attention_reads_every_format(name):
    rng = np.random.default_rng(0)
    cache = tw.cast(rng.normal(size=(2, 40, 256)).astype(np.float32), name)
    values = tw.cast(cache, "float32")
    for rows in (1, 20):
        q = rng.normal(size=(2, rows, 256)).astype(np.float32)
        expected = tw.attention(q, values, values)
        np.testing.assert_allclose(tw.attention(q, cache, cache), expected, atol=1e-5)


def test_rows_must_be_whole_blocks():
    with pytest.raises(ValueError, match="multiple of 256"):
        tw.cast(np.zeros((2, 288), np.float32), "q4_k")
    with pytest.raises(ValueError, match="whole blocks of 210 bytes"):
        tw.cast(tw.Quantized(np.zeros((2, 211), np.uint8), "q6_k"), "float32")
