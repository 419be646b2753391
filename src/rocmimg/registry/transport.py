"""Authenticated requests to one registry."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from rocmimg import secrets
from rocmimg.errors import ServiceError, SilenceError
from rocmimg.image.reference import DOCKER_HUB
from rocmimg.image.registry_config import allows_plain_http
from rocmimg.registry.certificates import Certificates, certificates_for
from rocmimg.registry.credentials import Credentials, stored_credentials
from rocmimg.system.downloads import http_session, timeouts
from rocmimg.system.index_settings import HostSettings
from rocmimg.system.settings import silence_limit


class RateLimitError(ServiceError):
    pass


class AccessError(ServiceError):
    """A 401 or a 403. Several registries also give these for what does not exist yet."""


def _as_it_is(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Given as `auth`, so that requests does not put .netrc's credentials in place of our header."""
    return request


class Transport:
    def __init__(self, registry: str, pushing: bool = False) -> None:
        """With `pushing`, tokens are asked for the right to push too, as the engine's would be."""
        self.registry = registry
        self.pushing = pushing
        self.settings = HostSettings.discover()
        self.session = http_session(self.settings)
        host = f"registry-1.{DOCKER_HUB}" if registry == DOCKER_HUB else registry
        self.root = f"{'http' if allows_plain_http(registry) else 'https'}://{host}"
        self._authorization: str | None = None

        def on_redirect(
            prepared_request: requests.PreparedRequest, response: requests.Response
        ) -> None:
            if urlsplit(str(prepared_request.url))[:2] != urlsplit(response.url)[:2]:
                prepared_request.headers.pop("Authorization", None)

        self.session.rebuild_auth = on_redirect  # type: ignore[method-assign]

    @cached_property
    def credentials(self) -> Credentials | None:
        return stored_credentials(self.registry)

    @cached_property
    def certificates(self) -> Certificates:
        return certificates_for(self.registry, self.settings.ca_bundle)

    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
    ) -> requests.Response | None:
        """None means that it is not there. Every other failure raises."""

        def send() -> requests.Response:
            url = urljoin(self.root, path)
            ours = self._authorization and urlsplit(url)[:2] == urlsplit(self.root)[:2]
            return self._send(
                method,
                url,
                {
                    **(headers or {}),
                    **({"Authorization": str(self._authorization)} if ours else {}),
                },
                data=data,
            )

        response = send()
        if response.status_code == 400 and self.root.startswith("http:"):  # it does speak TLS
            self.root = self.root.replace("http:", "https:", 1)
            response = send()
        # Once only: an expired token gets a new one, but a second refusal means no access.
        if response.status_code == 401 and urlsplit(response.url)[:2] == urlsplit(self.root)[:2]:
            self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            response = send()
        return None if response.status_code == 404 else self._checked(response)

    def _send(
        self, method: str, url: str, headers: Mapping[str, str], **options: Any
    ) -> requests.Response:
        if url.startswith(
            "https:"
        ):  # for each request, or REQUESTS_CA_BUNDLE would take their place
            options |= {"verify": self.certificates.authorities, "cert": self.certificates.client}
        try:
            return self.session.request(
                method, url, headers=headers, auth=_as_it_is, timeout=timeouts(), **options
            )
        except requests.ReadTimeout as error:
            raise SilenceError(urlsplit(url).netloc, silence_limit()) from error
        except requests.RequestException as error:
            reason = re.sub(r"\?[^\s)]*", "", str(error))  # a redirect's query is a signed address
            hint = "Check the name and the network."
            if isinstance(error, requests.exceptions.SSLError):
                hint = (
                    f"Put its CA certificate in certs.d/{self.registry}/ca.crt, "
                    "under /etc/docker or /etc/containers."
                )
            raise ServiceError(f"cannot reach {urlsplit(url).netloc}: {reason}", hint) from error

    def _checked(self, response: requests.Response) -> requests.Response:
        if response.ok:
            return response
        body = secrets.redact(" ".join(response.text.split()))[:300]
        said = f"{self.registry} answered {response.status_code} {body}".strip()
        login = f"`docker login {self.registry}`"
        if response.status_code == 429:
            wait = (
                f"{seconds} s"
                if (seconds := response.headers.get("Retry-After", "")).isdigit()
                else "a while"
            )
            hint = f"Wait {wait} and try again" + (
                ", or use a mirror." if self.credentials else f", or raise the limit with {login}."
            )
            raise RateLimitError(
                f"the registry is limiting requests; this does not mean that the image is missing ({said})",
                hint,
            )
        if response.status_code in (401, 403):
            raise AccessError(
                f"access is refused, or there is no such repository ({said})",
                f"Check the name, and run {login}.",
            )
        raise ServiceError(said, "Try again later.")

    def _answer(self, challenge: str) -> str | None:
        """The Authorization header that a challenge asks for."""
        basic = None
        if self.credentials:
            pair = f"{self.credentials.user}:{self.credentials.password}"
            basic = f"Basic {base64.b64encode(pair.encode()).decode()}"
            secrets.hide(basic[6:])
        # A scope holds commas, inside its quotes.
        fields = {
            key.lower(): quoted or bare
            for key, quoted, bare in re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]+))', challenge)
        }
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            return basic
        realm = fields["realm"]
        if not realm.startswith("https:") and not allows_plain_http(self.registry):
            raise ServiceError(
                f"{self.registry} asks for a login at {realm}, without TLS",
                "Tell its administrator.",
            )
        scopes = fields.get("scope", "").split()
        if self.pushing:
            scopes = [f"{scope},push" if scope.endswith(":pull") else scope for scope in scopes]
        query = {"service": fields.get("service"), "scope": scopes}
        if self.credentials and self.credentials.is_identity_token:
            form = {
                "grant_type": "refresh_token",
                "refresh_token": self.credentials.password,
                "client_id": "rocmimg",
            }
            response = self._send("POST", realm, {}, data=query | form, allow_redirects=False)
        else:
            response = self._send(
                "GET", realm, {"Authorization": basic} if basic else {}, params=query
            )
        try:
            body = self._checked(response).json()
            token = str(body.get("token") or body["access_token"])
        except (ValueError, KeyError, AttributeError) as error:
            raise ServiceError(
                f"the token service of {self.registry} gave no token", "Try again later."
            ) from error
        secrets.hide(token)
        return f"Bearer {token}"
