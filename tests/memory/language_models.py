"""Small language models of several families, and batches for them."""

import pytest
import torch

VOCABULARY = 1003
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": True}
FAMILIES = {
    "llama": _LLAMA,
    "gpt2": {},
    # The cap is low enough to matter.
    "gemma2": _LLAMA | {"head_dim": 16, "final_logit_softcapping": 0.3},
    "cohere": _LLAMA | {"logit_scale": 0.25},
    "granite": _LLAMA | {"logits_scaling": 0.125},
    "phi": {"intermediate_size": 64},  # Its head has a bias, and is not tied.
    "mixtral": _LLAMA | {"num_local_experts": 2, "output_router_logits": True},
}


def language_model(family="llama", **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.train()


def batch(length=24, rows=2, seed=0):
    """It has repeated tokens, padding and ignored labels."""
    ids = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids[:, 3], ids[0, 5:7] = 7, 0
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 1, -100)}


def gradients(model):
    return {
        name: param.grad.clone()
        for name, param in model.named_parameters()
        if param.grad is not None
    }


def saved_with_a_tokenizer(folder, text):
    """A folder that stands for a name on the Hub."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=VOCABULARY, special_tokens=["?"])
    words.train_from_iterator([text], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    language_model().save_pretrained(folder)
    return str(folder)
