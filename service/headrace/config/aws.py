"""The keys under `aws`, which serve MSK's IAM authentication and Glue's registry."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from headrace.config.values import Section, Text

IAM_MECHANISM = "AWS_MSK_IAM"
MECHANISM_PROPERTIES = ("sasl.mechanism", "sasl.mechanisms")
"""librdkafka has two names for it."""

PROPERTY_PREFIX = "aws."
_SHAPES = {
    "region": (r"[a-z0-9]+(-[a-z0-9]+)*", "a region such as eu-west-1"),
    "role_arn": (r"arn:[a-z-]+:iam::\d+:role/\S+", "an ARN such as arn:aws:iam::123456789012:role/headrace"),
    "glue_registry": (r"[\w$#.-]{1,255}", "a registry's name, not its ARN"),
    "glue_endpoint": (r"https?://[^\s/@]+\S*", "a URL that starts with http:// or https://"),
}


class AwsConfig(Section):
    region: Text | None = None
    role_arn: Text | None = None
    access_key_id: Annotated[Text | None, Field(repr=False)] = None
    secret_access_key: Annotated[Text | None, Field(repr=False)] = None
    session_token: Annotated[Text | None, Field(repr=False)] = None
    glue_registry: Text = "default-registry"
    glue_endpoint: Text | None = None

    def as_properties(self) -> dict[str, str]:
        """A Kafka client is given only its properties, so these settings travel among them."""
        given = self.model_dump(exclude_defaults=True)
        return {PROPERTY_PREFIX + name: value for name, value in given.items()}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> tuple[Self, dict[str, str]]:
        """The settings that `as_properties` gave, and the other properties."""
        names = {PROPERTY_PREFIX + name: name for name in cls.model_fields}
        own = cls(**{names[key]: value for key, value in properties.items() if key in names})
        return own, {key: value for key, value in properties.items() if key not in names}

    @field_validator(*_SHAPES)
    @classmethod
    def _check_shape(cls, text: str, info: ValidationInfo) -> str:
        pattern, expected = _SHAPES[str(info.field_name)]
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"expected {expected}")
        return text

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        pair = self.access_key_id, self.secret_access_key
        if any((*pair, self.session_token)) and not all(pair):
            raise ValueError("access_key_id and secret_access_key go together, and session_token needs both")
        return self


def uses_iam(properties: Mapping[str, str]) -> bool:
    return any(properties.get(name, "").upper() == IAM_MECHANISM for name in MECHANISM_PROPERTIES)
