"""Small, unmodified third-party models. `nox -s models` installs their packages."""

import numpy as np
import pytest

from tests.frameworks.assertions import LABELS, RNG, TOKENS, assert_trains, compute_label_entropy
from trsolver import adapters

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
RGB_IMAGES = RNG.random((12, 32, 32, 3), dtype=np.float32)


@pytest.mark.parametrize("name", ["gpt2", "distilbert", "lora"])
def test_hugging_face_with_dict_batches(name):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    tokens = torch.tensor(TOKENS)
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    if name == "distilbert":
        sizes = {"vocab_size": 7, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
        config = transformers.DistilBertConfig(num_labels=3, **sizes)
        model = transformers.DistilBertForSequenceClassification(config)
        batch["labels"] = torch.tensor(LABELS)
    else:
        sizes = {"vocab_size": 7, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(initializer_range=0.2, **sizes)
        )
    if name == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    # Sequences with a common prefix leave a language model an irreducible loss.
    constant_loss = compute_label_entropy(batch["labels"].numpy())
    assert_trains(adapters.TorchProblem(model, [batch]), constant_loss, max_fraction=0.5)


def test_timm_resnet():
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=3)
    assert_trains(adapters.TorchProblem(model, (RGB_IMAGES.transpose(0, 3, 1, 2), LABELS)))


def test_keras_application():
    pytest.importorskip("tensorflow")
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.125, weights=None, classes=3)
    assert_trains(adapters.TFProblem(model, (RGB_IMAGES, LABELS)))


def test_flax_transformer():
    jax, nn = pytest.importorskip("jax"), pytest.importorskip("flax.linen")

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens, deterministic=False):
            positions = self.param("positions", nn.initializers.normal(), (5, 8), "float32")
            x = nn.Embed(7, 8)(tokens) + positions
            attention = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=deterministic)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x))))
            return nn.Dense(7)(x)

    params = Transformer().init(jax.random.key(0), TOKENS, deterministic=True)
    problem = adapters.JaxProblem(Transformer(), (TOKENS, TOKENS), params=params)
    assert_trains(problem, compute_label_entropy(TOKENS))
