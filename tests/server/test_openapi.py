"""Requests drawn from the OpenAPI description, valid and not, never get a server error."""

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.core.errors import InvalidSchema, UnsupportedSchema

from tests.server.service_user import VECTORS
from tests.server.specs import make_small_spec


@st.composite
def draw_invalid_case(draw, operation):
    """Some negations of a recursive schema have no values, or none that schemathesis can draw."""
    try:
        return draw(operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    except (InvalidSchema, UnsupportedSchema):
        reject()


def test_no_request_gets_a_500(service, create_user, model, request):
    admin, other = create_user(admin=True), create_user()
    document = admin.http.get(f"{service.address.url}/openapi.json").json()
    operations = [
        result.ok() for result in schemathesis.openapi.from_dict(document).get_all_operations()
    ]
    job, artifact = admin.lab.run(make_small_spec(model)).id, admin.lab.upload(VECTORS)
    statuses = set()

    def send_case(case, use_real_ids):
        if use_real_ids:  # drawn names match nothing, and would all stop at the first check
            real_ids = {"id": job if "/jobs" in case.path else artifact, "user": other.name}
            for name in real_ids.keys() & (case.path_parameters or {}).keys():
                case.path_parameters[name] = real_ids[name]
            if isinstance(case.body, dict) and "model" in case.body:
                case.body["model"] = model
        headers = {"Authorization": f"Bearer {admin.token}"}
        response = case.call(service.address.url, session, headers=headers)
        assert response.status_code < 500, response.text
        statuses.add(response.status_code)
        service.store.redis.delete("sx:limits")

    with requests.Session() as session:
        session.trust_env = False
        for operation in sorted(operations, key=lambda o: o.method.upper() == "DELETE"):
            strategies = [operation.as_strategy() | draw_invalid_case(operation)]
            if operation.method.upper() == "POST" and operation.path.endswith("/jobs"):
                strategies.append(
                    draw_invalid_case(operation)
                )  # alone, it fails if every draw is rejected
            for strategy in strategies:
                settings(
                    max_examples=request.config.getoption("--seeds"),
                    derandomize=True,
                    deadline=None,
                    phases=[Phase.generate],
                    suppress_health_check=list(HealthCheck),
                )(given(strategy, st.booleans())(send_case))()
    for status in admin.lab.jobs(limit=10_000):
        admin.lab.job(status.id).cancel()
    assert {200, 204, 404, 422} <= statuses
