"""Signing in and out in a browser."""

import base64
import contextlib
import hashlib
import re
from html import escape

from aiohttp import web

from fleet_collector.web.access import COOKIE, Logins
from fleet_collector.web.workers import Failure
from fleet_core.units import DAY

SIGN_IN, SIGN_OUT = "/login", "/logout"

# The server decides when a session ends. While the cookie lasts, it knows a browser for one.
_COOKIE_SECONDS = 400 * DAY
_OWN_PATH = re.compile(r"/(?!/)[!-\[\]-~]*")  # a browser reads a backslash as a slash
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
main { max-width: 22rem; margin: 18vh auto 0; padding: 0 1rem }
h1 { font-size: 1.5rem }
input, button { font: inherit; box-sizing: border-box; width: 100%; padding: .5rem .75rem;
  margin: .25rem 0 .75rem; border: 1px solid GrayText; border-radius: 6px }
button { background: #2f66b3; border-color: #2f66b3; color: #fff; cursor: pointer }
[role=alert] { border-left: 3px solid #c0322b; padding-left: .75rem }
code { white-space: nowrap }
"""
_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'sha256-{digest}'; img-src data:; form-action 'self'">
<link rel="icon" href="data:,"><title>{title} · fleetctl</title><style>{style}</style>
<main><h1>{title}</h1>{fault}{content}</main></html>
"""
# Addresses are relative, so that the app works under a proxy's prefix.
_FORM = """<form method="post" action="{root}login">
<input type="hidden" name="next" value="{target}"><label for="token">Token</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<button>Sign in</button></form>
<p>An admin makes you one with <code>fleetctl tokens create</code>.</p>"""


def refuse(request: web.Request, failure: Failure) -> web.Response:
    """Say that a login is missing or not enough, in the way that the sender can act on."""
    headers, status = request.headers, failure.status
    root = "../" * (request.rel_url.raw_path.count("/") - 1) or "./"
    # Only a browser that opens a page sends the second, and the first only to a secure site.
    if headers.get("Sec-Fetch-Dest") == "document" or "Upgrade-Insecure-Requests" in headers:
        if status == 401:
            return _form(request.raw_path, 401, root=root)
        back = f'<p><a href="{root}">Go to the overview</a></p>'
        fault = f"{failure.message[0].upper()}{failure.message[1:]}."
        return _page("No access", back, status, fault)
    response = web.json_response({"error": failure.message}, status=status)
    if status == 401:
        # Some programs send a password only when asked. A page's script must raise no prompt.
        basic = 'Basic realm="fleetctl: the password is the token"'
        in_browser = COOKIE in request.cookies or "Sec-Fetch-Dest" in headers
        response.headers["WWW-Authenticate"] = "Bearer" if in_browser else basic
    return response


def _form(target: str, status: int, fault: str = "", root: str = "./") -> web.Response:
    """Return the page that asks for a token, and then leads to `target`."""
    return _page("Sign in", _FORM.format(root=root, target=escape(target)), status, fault)


def _page(title: str, content: str, status: int, fault: str) -> web.Response:
    fault = fault and f'<p role="alert">{escape(fault)}</p>'
    page = _PAGE.format(digest=_DIGEST, style=_STYLE, title=title, fault=fault, content=content)
    # Under any scheme but Basic, the browser shows the page and no prompt of its own.
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.Response(text=page, status=status, content_type="text/html", headers=headers)


def routes(logins: Logins) -> list[web.RouteDef]:
    """Return the routes, which need no login."""

    async def ask(_: web.Request) -> web.Response:
        return _form("/", 200)

    async def sign_in(request: web.Request) -> web.Response:
        fields = None
        if request.content_type != "multipart/form-data":  # the page's form uploads nothing
            with contextlib.suppress(ValueError, LookupError):
                fields = await request.post()
        if fields is None:
            return _form("/", 400, "The form could not be read. Try again.")
        target = str(fields.get("next"))
        target = target if _OWN_PATH.fullmatch(target) else "/"
        if (session := await logins.begin(str(fields.get("token", "")).strip())) is None:
            return _form(target, 401, "That token is wrong, or has expired or been revoked.")
        logins.end(request.cookies.get(COOKIE, ""))
        response = web.Response(status=303, headers={"Location": f".{target}"})
        response.set_cookie(
            COOKIE,
            session,
            max_age=_COOKIE_SECONDS,
            httponly=True,
            samesite="Lax",
            secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
        )
        return response

    async def sign_out(request: web.Request) -> web.Response:
        logins.end(request.cookies.get(COOKIE, ""))
        response = web.Response(status=303, headers={"Location": f".{SIGN_IN}"})
        response.del_cookie(COOKIE)
        return response

    return [
        web.get(SIGN_IN, ask, allow_head=False),
        web.post(SIGN_IN, sign_in),
        web.post(SIGN_OUT, sign_out),
    ]
