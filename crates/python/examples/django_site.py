"""A Django site with sessions, a cache, a rate limit and huey's tasks, and no server but its own.

export SITE_STATE=$PWD/state SITE_SECRET=...
gunicorn --preload --workers 16 django_site &
huey_consumer django_site.huey
"""

import os
from pathlib import Path

import limits
from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path

import latchwork.contrib.limits  # noqa: F401 - for latchwork://
from latchwork.contrib.huey import LatchworkHuey

STATE = Path(os.environ["SITE_STATE"]).absolute()
GIFTS = limits.RateLimitItemPerHour(100)

settings.configure(
    SECRET_KEY=os.environ["SITE_SECRET"],
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    ROOT_URLCONF=__name__,
    CACHES={"default": {"BACKEND": "latchwork.contrib.django.LatchworkCache", "LOCATION": STATE}},
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
    MIDDLEWARE=[
        "django.middleware.common.CommonMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
    ],
)
application = get_wsgi_application()
huey = LatchworkHuey("site", path=STATE)
limiter = limits.strategies.MovingWindowRateLimiter(
    limits.storage.storage_from_string(f"latchwork://{STATE}")
)
cache.add("visits", 0, timeout=None)


@huey.task()
def thank(visit: int) -> str:
    return f"Thank you for visit {visit}"


def index(request: HttpRequest) -> JsonResponse:
    request.session["visits"] = request.session.get("visits", 0) + 1
    visit = cache.incr("visits")
    return JsonResponse(
        {
            "worker": os.getpid(),
            "visit": visit,
            "your_visits": request.session["visits"],
            "has_gift": limiter.hit(GIFTS),
            "task": thank(visit).id,
        }
    )


urlpatterns = [path("", index)]
