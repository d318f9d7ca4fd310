"""Checks that the two sides of a join's key can be compared."""

from collections.abc import Mapping

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.text import did_you_mean

_KINDS = {DType.BYTES: "text", DType.INT64: "an integer"}


def check_key(
    setting: str, key: Mapping[str, str], sides: tuple[str, str], inputs: Mapping[str, FeatureSet]
) -> None:
    """`sides` names the rows' dataset and the other one."""
    for names in key.items():
        ours, theirs = (_key_feature(setting, *each, inputs) for each in zip(sides, names, strict=True))
        if ours.dtype != theirs.dtype or len({ours.time_unit, theirs.time_unit} - {None}) > 1:
            kinds = [
                f"{feature.name!r} is {feature.time_unit or _KINDS[feature.dtype]} in {side}"
                for side, feature in zip(sides, (ours, theirs), strict=True)
            ]
            raise ConfigError(
                f"{setting}: {' and '.join(kinds)}, so no row would match. Cast one under that topic's "
                "features.add, and join on the added feature"
            )


def _key_feature(setting: str, side: str, name: str, inputs: Mapping[str, FeatureSet]) -> Feature:
    features = inputs[side]
    if name not in features:
        hint = (
            did_you_mean(name, features.names) or "; if the names differ, write {the rows' name: the other's}"
        )
        raise ConfigError(f"{setting}: {side} has no feature {name!r}{hint}")
    if (feature := features[name]).levels or feature.dtype not in _KINDS:
        raise ConfigError(
            f"{setting}: {name!r} is {feature.type_text} in {side}, and a key is text or an integer, "
            "outside any array"
        )
    return feature
