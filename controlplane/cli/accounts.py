"""Commands for logins, tokens and users."""

import json
import os

import click

from closeranks.client import CA_VARIABLE, Client
from controlplane.cli.connect import TOKEN_VARIABLE, Connection, connect
from controlplane.cli.tables import age, json_option, show_rows
from controlplane.home import Home, write_privately


def login_link(client: Client, url: str | None = None, user: str | None = None) -> str:
    return f"{url or client.url}/login/{client.post('tokens', {'kind': 'login', 'user': user})['token']}"


def _print_link(connection: Connection, user: str | None) -> None:
    print(login_link(connection.client, connection.running.public_url if connection.running else None, user))


@click.command()
@click.argument("url", required=False)
@click.option("--token", envvar=TOKEN_VARIABLE, help="An API token of that control plane. Asked for if left out.")
@click.option(
    "--tls-ca",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    envvar=CA_VARIABLE,
    help="Who signed its certificate.",
)
@click.option("--forget", is_flag=True, help="Go back to this home's own control plane.")
def login(url: str | None, token: str | None, tls_ca: str | None, forget: bool) -> None:
    """Remember the control plane at URL for later commands."""
    home = Home()
    if forget:
        home.login.unlink(missing_ok=True)
        return
    if url is None:
        raise click.UsageError("give the control plane's URL, or --forget")
    if tls_ca:
        os.environ[CA_VARIABLE] = tls_ca
    token = (token or click.prompt("API token", hide_input=True, err=True)).strip()
    client = Client(url, token)
    user = client.get("users/me")
    home.path.mkdir(0o700, parents=True, exist_ok=True)
    write_privately(home.login, json.dumps({"url": client.url, "token": token, "ca_file": tls_ca}))
    print(f"Logged in to {client.url} as {user['name']}.")


@click.command()
@click.option("--user", help="For this user. Only an admin may.")
def link(user: str | None) -> None:
    """Print a new one-time login link for the dashboard."""
    _print_link(connect(), user)


@click.command()
@click.option("--join", is_flag=True, help="A token with which nodes join. Only an admin may.")
@click.option("--user", help="For this user. Only an admin may.")
@click.option("--label", default="", help="To tell it by in `closeranks tokens`.")
def token(join: bool, user: str | None, label: str) -> None:
    """Print a new API token."""
    print(connect().client.post("tokens", {"kind": "join" if join else "api", "user": user, "label": label})["token"])


@click.command()
@json_option
def tokens(as_json: bool) -> None:
    """List the tokens that are valid."""
    columns = {"id": "id", "kind": "kind", "user": "user", "made": lambda it: age(it["created_at"]), "label": "label"}
    show_rows(connect().client.get("tokens"), columns, as_json, "No tokens.")


@click.command()
@click.argument("token_id", metavar="ID", type=int)
def revoke(token_id: int) -> None:
    """Revoke a token. For a join token, this shuts out the nodes that joined with it."""
    connect().client.call("DELETE", f"tokens/{token_id}", None)


@click.command()
@click.argument("name")
@click.option("--role", type=click.Choice(["viewer", "operator", "admin"]), default="operator", show_default=True)
def adduser(name: str, role: str) -> None:
    """Add a user, and print their login link. Whoever may submit a job has a shell on the nodes."""
    connection = connect()
    connection.client.post("users", {"name": name, "role": role})
    _print_link(connection, name)
