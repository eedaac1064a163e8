import shutil
from contextlib import contextmanager


@contextmanager
def browser_page():
    """Yields a page in Chromium, and a list that collects the URLs that it requests."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        yield page, requests
