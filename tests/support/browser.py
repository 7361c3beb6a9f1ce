import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    """A page that can reach files and loopback only. `page.blocked` has what else it asked for."""
    executable = shutil.which("chromium")
    assert executable, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.blocked = []

        def refuse(route):
            page.blocked.append(route.request.url)
            route.abort()

        page.route(
            lambda url: not url.startswith(("file:", "data:", "blob:", "http://127.0.0.1")), refuse
        )
        page.set_default_timeout(90_000)
        yield page
        browser.close()
