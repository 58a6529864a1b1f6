"""The HTTP service that a harness calls as its model, and that records each call as a turn.

To follow a call, read `model_routes._CompletionRoute.respond`, and then `completion.Gateway`.
"""
