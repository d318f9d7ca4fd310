"""The config file: its keys, and how it is read."""

from headrace.config.aws import AwsConfig
from headrace.config.join import JoinConfig
from headrace.config.load import ConfigSource, load_config
from headrace.config.service import (
    Compression,
    Config,
    FileFormat,
    HttpConfig,
    LogConfig,
    OutputConfig,
    RollConfig,
)
from headrace.config.topic import (
    ApicurioConfig,
    ChunksConfig,
    FeaturesConfig,
    Limits,
    Override,
    RowSettings,
    SampleConfig,
    SplitsConfig,
    TopicConfig,
)
from headrace.config.values import Properties

__all__ = [
    "ApicurioConfig",
    "AwsConfig",
    "ChunksConfig",
    "Compression",
    "Config",
    "ConfigSource",
    "FeaturesConfig",
    "FileFormat",
    "HttpConfig",
    "JoinConfig",
    "Limits",
    "LogConfig",
    "OutputConfig",
    "Override",
    "Properties",
    "RollConfig",
    "RowSettings",
    "SampleConfig",
    "SplitsConfig",
    "TopicConfig",
    "load_config",
]
