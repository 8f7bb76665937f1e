"""Whole language models on any device: Llama, Mistral, Qwen, Gemma and RWKV. Start with `load`."""

from nkern.models.loading import load, load_tokenizer
from nkern.models.model import Model
from nkern.models.state import State
from nkern.models.text.tokenizer import Tokenizer

__all__ = ["Model", "State", "Tokenizer", "load", "load_tokenizer"]
