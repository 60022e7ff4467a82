"""Downloads SmolLM2-135M-Instruct for the tests of --model, and writes it to the named GGUF file."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Reads a safetensors file of bfloat16, which is the upper half of a float32."""
    data = np.memmap(path, dtype=np.uint8, mode="r")
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:body].tobytes()).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            halves = np.array(data[body + start : body + end]).view(np.uint16)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def interleave(weights: np.ndarray, heads: int) -> np.ndarray:
    """In each head, llama.cpp rotates neighbouring rows together, and transformers the two halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).transpose(0, 2, 1, 3).reshape(weights.shape)


def convert(source: Path, target: Path) -> None:
    config, tokenizer, chat = (
        json.loads((source / name).read_text()) for name in FILES if name.endswith(".json")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(target, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in tensors(source / "model.safetensors"):
        kind = name.split(".")[-2]
        weights = interleave(stored, heads[kind]) if kind in heads else stored
        new_name = names.get_name(name, try_suffixes=(".weight",))
        if weights.ndim == 1:
            out.add_tensor(new_name, weights)
        else:
            out.add_tensor(new_name, gguf.quantize(weights, QUANTIZATION), raw_dtype=QUANTIZATION)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "model.gguf")
        for name in FILES:
            hf_hub_download(REPOSITORY, name, local_dir=scratch)
        convert(Path(scratch), draft)
        draft.rename(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
