"""The reviewer's tools: check, test, explain and replay."""
