"""How the official clients of each protocol are pointed at a gateway."""


def client_environment(base_url: str, api_key: str) -> dict[str, str]:
    """Return the variables that point the OpenAI, Anthropic and Google clients at a gateway.

    `base_url` ends in /v1, which Anthropic's and Google's clients add themselves.
    """
    root = base_url.removesuffix("/v1")
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": api_key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_KEY": api_key,
        "GOOGLE_GEMINI_BASE_URL": root,
        "GEMINI_API_KEY": api_key,
    }
