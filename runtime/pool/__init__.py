"""NebulaSD: draft and target workers that serve shared pools of requests."""
