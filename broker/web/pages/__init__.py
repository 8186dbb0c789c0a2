"""The Workbench's pages, one module for each."""

from litestar.handlers import HTTPRouteHandler

from broker.web.pages import (
    accounts,
    activity,
    connect,
    consent,
    conversation,
    experiments,
    frame,
    help,
    inbox,
    overview,
    policies,
)

ROUTES = [
    value
    for module in (
        frame,
        overview,
        connect,
        consent,
        accounts,
        inbox,
        conversation,
        activity,
        policies,
        experiments,
        help,
    )
    for value in vars(module).values()
    if isinstance(value, HTTPRouteHandler)
]
