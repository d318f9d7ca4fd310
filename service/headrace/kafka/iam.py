"""Amazon MSK's IAM authentication, which is OAUTHBEARER with a signed request as the token."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from headrace import aws
from headrace.config.aws import IAM_MECHANISM, MECHANISM_PROPERTIES, AwsConfig
from headrace.errors import HeadraceError

# A token is good for 15 minutes, but the keys that signed it may have only 10 left.
_TOKEN_SECONDS = 600

logger = logging.getLogger(__name__)


class TokenSource:
    """A client's `oauth_cb`.

    The client calls it on a thread of its own, so a client that nobody polls gets new tokens too. It does so
    when 80% of a token's life has passed, and every 10 s after a failure.
    """

    def __init__(self, config: AwsConfig, servers: str) -> None:
        """Raises if there is no token to be had. A client would wait 10 s for one, and not give the cause."""
        aws.require_extra("aws_msk_iam_sasl_signer", f"kafka: sasl.mechanism {IAM_MECHANISM}")
        with aws.translating_errors("broker"):
            # A token holds only for the cluster's own region.
            self._config, self._region = config, aws.region_of_brokers(servers) or aws.find_region(config)
        self._first: tuple[str, float] | None = self._sign()
        self._has_failed = False

    def __call__(self, _: str | None) -> tuple[str, float]:
        """The token, and the time at which it expires."""
        try:
            token, self._first = self._first or self._sign(), None
        except HeadraceError as error:
            if not self._has_failed:  # The client reports only that its callback failed.
                logger.warning("cannot renew the token for MSK: %s", error)
            self._has_failed = True
            raise
        self._has_failed = False
        return token

    def _sign(self) -> tuple[str, float]:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        from botocore.credentials import CredentialProvider

        with aws.translating_errors("broker"):
            keys, provider = aws.current_keys(self._config, self._region), CredentialProvider()
            provider.load = lambda: keys
            token, expiry_ms = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(
                self._region, provider
            )
        return token, min(expiry_ms / 1000, time.time() + _TOKEN_SECONDS)


def with_iam(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Properties that name MSK's mechanism, as librdkafka takes them. With no broker, no token is needed."""
    config, others = AwsConfig.from_properties(properties)
    translated: dict[str, Any] = others | dict.fromkeys(MECHANISM_PROPERTIES, "OAUTHBEARER")
    if servers := others.get("bootstrap.servers"):
        translated["oauth_cb"] = TokenSource(config, servers)
    return translated
