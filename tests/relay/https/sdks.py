"""Validates recorded HTTP requests with a provider's SDK, and prints their distinct paths.

Arguments: PROVIDER_NAME ACCESS_KEY SECRET_KEY. Standard input is a JSON array of requests.
"""

import base64
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

RecordedRequest = dict[str, Any]


def validate_bird_request(request: RecordedRequest) -> None:
    """Asserts that the body of `request` matches the Bird SDK's models and has no unknown field."""
    from bird._generated import EmailMessageBatchRequest, EmailMessageSendRequest

    if request["path"].endswith("batches"):
        messages = EmailMessageBatchRequest.model_validate_json(request["body"]).messages
    else:
        messages = [EmailMessageSendRequest.model_validate_json(request["body"])]
    for message in messages:
        # The models accept unknown fields, so check for misspelled ones explicitly.
        assert not any(model.model_extra for model in [message, *message.attachments]), message


def validate_ses_request(request: RecordedRequest, access_key: str, secret_key: str) -> None:
    """Asserts that `request` matches the SES v2 model and has the SigV4 signature that botocore computes."""
    from botocore import auth, awsrequest, credentials, session, validate

    service = session.Session().get_service_model("sesv2")
    operation = service.operation_model("SendEmail" if request["body"] else "GetAccount")
    assert (request["method"], request["path"]) == (operation.http["method"], operation.http["requestUri"])
    if request["body"]:
        parameters = json.loads(request["body"])
        base64.b64decode(parameters["Content"]["Raw"]["Data"], validate=True)
        validate.validate_parameters(parameters, operation.input_shape)

    headers = request["headers"]
    signed_header_names = headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    aws_request = awsrequest.AWSRequest(
        request["method"],
        f"https://{headers['host']}{request['path']}",
        {name: headers[name] for name in signed_header_names},
        request["body"].encode(),
    )
    aws_request.context["timestamp"] = headers["x-amz-date"]
    signer = auth.SigV4Auth(credentials.Credentials(access_key, secret_key), service.signing_name, "eu-west-1")
    string_to_sign = signer.string_to_sign(aws_request, signer.canonical_request(aws_request))
    expected_signature = signer.signature(string_to_sign, aws_request)
    assert headers["authorization"].endswith(f"Signature={expected_signature}"), headers


def main() -> None:
    provider_name, access_key, secret_key = sys.argv[1:]
    validate_request: Callable[[RecordedRequest], None] = {
        "bird": validate_bird_request,
        "ses": partial(validate_ses_request, access_key=access_key, secret_key=secret_key),
    }[provider_name]
    requests: list[RecordedRequest] = [
        request for request in json.load(sys.stdin) if request["body"] or provider_name == "ses"
    ]
    for request in requests:
        validate_request(request)
    print(*sorted({request["path"] for request in requests}))


if __name__ == "__main__":
    main()
