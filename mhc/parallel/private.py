"""The one private name of transformers that sharding needs. Its public setter has no getter."""

from typing import Any


def experts_implementation(experts: Any) -> str:
    return experts.config._experts_implementation or "eager"
