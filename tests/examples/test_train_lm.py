import codecs

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import train_lm
from flax import nnx
from models.hybrid import HybridLM
from models.mamba import Mamba2LM, MambaLM
from models.transformer import Transformer
from training import text
from training.checkpoints import Checkpoints

from jaxkern.testing._compare import assert_close

POEM = "Café au lait,\n\n  naïve_words: 12345!\n"


@pytest.mark.quick(1)
@pytest.mark.parametrize("model", ["mamba", "mamba2", "transformer", "hybrid"])
def test_the_loss_falls_and_follows_the_reference(model, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text((POEM + "\n\n") * 300, encoding="utf-8")
    sizes = [
        "--steps",
        "30",
        "--batch",
        "2",
        "--length",
        "16",
        "--width",
        "64",
        "--layers",
        "4" if model == "hybrid" else "1",
        "--vocabulary",
        "264",
    ]
    ours, plain = train_lm.main(["--model", model, "--text", str(path), *sizes])
    assert ours.held_out_losses[-1] < ours.held_out_losses[0] - 0.5
    np.testing.assert_allclose(ours.held_out_losses, plain.held_out_losses, rtol=0.02)
    assert "jaxkern_linear_cross_entropy_vjp" in capsys.readouterr().out


@jax.default_matmul_precision("highest")
def test_the_hybrid_model_keeps_documents_apart():
    tokens = text.Tokenizer("", 256).encode_documents("ab\n\nc\n\n\nde\n\n\n\nfgh\n\n\n")
    assert bytes(tokens.tolist()) == b"\0ab\n\nc\0de\0fgh"
    rows = np.stack([tokens, np.roll(tokens, -6), np.roll(tokens, -9)])
    logits = nnx.jit(HybridLM.__call__)(HybridLM(256, 64, 4, 13, jnp.float32, nnx.Rngs(0)), rows)
    assert_close(logits[0, 6:], jnp.concatenate([logits[1, :3], logits[2, :4]]), 1e-4)


@pytest.mark.parametrize("model_type", [MambaLM, Mamba2LM, Transformer])
def test_decoding_token_by_token_gives_the_parallel_logits(model_type):
    model = model_type(50, 64, 2, 18, jnp.float32, nnx.Rngs(0))
    tokens = np.random.default_rng(0).integers(50, size=(2, 18))
    decode, cache, logits = nnx.jit(model_type.decode), model.init_cache(2), []
    with jax.default_matmul_precision("highest"):
        for token in tokens.T:
            step_logits, cache = decode(model, token, cache)
            logits.append(step_logits)
        assert_close(np.stack(logits, 1), nnx.jit(model_type.__call__)(model, tokens), 3e-5)


@pytest.mark.parametrize(
    "data",
    [
        POEM.encode("utf-8-sig"),
        POEM.encode("utf-16"),
        codecs.BOM_UTF16_BE + POEM.encode("utf-16-be"),
        POEM.encode("utf-32"),
        POEM.replace("\n", "\r\n").encode(),
        POEM.replace("\n", "\r").encode(),
        POEM.replace("é", "e\u0301").encode(),
        POEM.rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(data)
    assert text.read(path) == POEM


def test_a_named_encoding_is_used(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(POEM.encode("cp1252"))
    assert text.read(path, "cp1252") == POEM


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "bring more text"),
        ("a\nb\né".encode("cp1252"), "line 3: not valid utf-8"),
        ("plain".encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_a_bad_file_is_named(data, message, tmp_path, capsys):
    if data is not None:
        (tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(SystemExit):
        train_lm.main(["--text", str(tmp_path / "text.txt")])
    assert message in capsys.readouterr().err


def test_the_tokenizer_loses_nothing():
    tokenizer = text.Tokenizer(text.bundled(with_library=False), 1000)
    unseen = POEM + "\t日本語 ²½ __x__ \x0c🙂"
    assert len(tokenizer.pieces) == 1000
    assert len(tokenizer.encode(" the")) == 1
    assert tokenizer.decode(tokenizer.encode(unseen).tolist()) == unseen


@pytest.mark.parametrize("gap", ["\n\n\n", "\n \n\t\n", "\n\xa0\n\n \n"], ids=repr)
def test_two_blank_lines_end_a_document(gap):
    tokenizer = text.Tokenizer("One", 256)
    tokens = tokenizer.encode_documents(f"One\n \nstill one{gap}Two\n")
    assert bytes(tokens.tolist()) == b"\0One\n \nstill one\0Two"


@pytest.mark.parametrize("part", ["facts", "state"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(part, tmp_path, capsys):
    saved = Checkpoints(tmp_path, 1, {"model": "m"})
    for step in 1, 2:
        saved.save(step, {"w": jnp.full(3, step)}, [step])
    for path in (tmp_path / "2" / part).rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:9])
    like, resumed = {"w": jnp.zeros(3, int)}, Checkpoints(tmp_path, 1, {"model": "m"})
    step, state, losses = resumed.restore(like)
    assert (step, state["w"].tolist(), losses) == (1, [1, 1, 1], [1])
    assert "step 2 is damaged" in capsys.readouterr().out and any(tmp_path.glob("damaged-2-*/*"))
    resumed.save(2, {"w": jnp.full(3, 7)}, [7])
    assert Checkpoints(tmp_path, 1, {"model": "m"}).restore(like)[1]["w"].tolist() == [7, 7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "hybrid"])
def test_fp8_changes_the_losses_only_a_little(model, tmp_path):
    (path := tmp_path / "text.txt").write_text((POEM + "\n\n") * 300, encoding="utf-8")
    sizes = (
        "--steps 20 --batch 2 --length 16 --width 64 --layers 1 --vocabulary 264 --precision fp8"
    )
    ours, plain = train_lm.main(["--model", model, "--text", str(path), *sizes.split()])
    assert 1e-4 < abs(np.log(ours.held_out_losses) - np.log(plain.held_out_losses)).max() < 0.03
