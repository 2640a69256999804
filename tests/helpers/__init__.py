"""Test data builders, reference implementations and assertions that several test files share."""
