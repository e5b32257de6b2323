"""What `warmfs check` masks in a store's messages, and what it leaves readable."""

import pytest

from warmfs.cli._check._redaction import Redactor


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Invalid token ya29.c.b0AXv0zTPxQ7-kLm_9RsTuVwXyZ012345", "b0AXv0z"),
        ("The key AKIAIOSFODNNEXAMPLE does not exist", "AKIA"),
        ("signed by wJalrXUtnFEMI/KMDENG/bPxRfiCYEXAMPLEKEYa.", "MDENG"),
        ("got Authorization: Bearer wombat", "wombat"),
        ("got x-amz-security-token:wombat", "wombat"),
        ("SharedKey account:wombat", "wombat"),
        ("Credential=wombat/20260101/us-east-1/s3/aws4_request", "wombat"),
        ("GET /bucket/a?X-Goog-Signature=wombat&b=1 failed", "wombat"),
        ("https://host/a?anything=wombat failed", "wombat"),
        ("proxy socks5://me:wombat@host refused", "wombat"),
        ('{"access_token": "wombat"}', "wombat"),
        ("<AWSAccessKeyId>wombat</AWSAccessKeyId>", "wombat"),
        ("AccountName=a;AccountKey=wombat==;", "wombat"),
    ],
)
def test_what_looks_like_a_secret_is_masked(text, secret):
    assert secret not in Redactor().redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "HTTP 403: SignatureDoesNotMatch: The request signature we calculated does not match",
        "HTTP 400: XAmzContentChecksumMismatch",
        "NoSuchKey: The specified key does not exist: 'SCRATCH/replace-parts-commit'",
        "anon does not have storage.objects.create access at http://127.0.0.1:9000",
    ],
)
def test_the_cause_stays_readable(text):
    redactor = Redactor()
    redactor.learn({"token": "anon", "key": "a", "endpoint_url": "http://127.0.0.1:9000"})
    redactor.learn_environment({"TOKENIZERS_PARALLELISM": "not"})
    assert redactor.redact(text) == text


def test_given_secrets_are_masked_in_any_spelling():
    redactor = Redactor()
    redactor.learn({"token": {"refresh": "one/two"}, "connection_string": "A=b;AccountKey=three"})
    redactor.learn_environment({"https_proxy": "http://me:four@host", "HF_TOKEN": "fivesix"})
    assert redactor.redact("one/two one%2Ftwo three four fivesix b") == "*** *** *** *** *** b"
