"""The commands' side of the admin listener."""

import json
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT = 10.0


class AdminError(Exception):
    pass


@dataclass(frozen=True)
class AdminClient:
    url: str
    token: str | None = None
    ca: Path | None = None

    def call(self, path: str, body: object = None) -> Any:
        base = (self.url if "://" in self.url else f"http://{self.url}").rstrip("/")
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        opener = self._opener()
        try:
            request = urllib.request.Request(base + path, data, headers)
            with opener.open(request, timeout=TIMEOUT) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise AdminError(f"{base} answered {error.code}: {_explanation(error)}") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "reason", error)
            problem = f"no admin listener answers at {base} ({cause}); see --admin"
            if isinstance(cause, ssl.SSLCertVerificationError):
                problem = f"{base} is not trusted ({cause.verify_message}); see --ca"
            raise AdminError(problem) from None

    def _opener(self) -> urllib.request.OpenerDirector:
        """With no proxy from the environment: that would be given the token."""
        try:
            tls = ssl.create_default_context(cafile=self.ca)
        except OSError:
            raise AdminError(f"--ca: {self.ca} is missing, or is not a PEM certificate") from None
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        return urllib.request.build_opener(*handlers)


def _explanation(error: urllib.error.HTTPError) -> str:
    try:
        explanation = json.load(error)["error"]
    except ValueError, KeyError, TypeError:
        explanation = None
    return explanation if isinstance(explanation, str) else "is that the admin listener's address?"
