"""Opens a page in headless Chromium, wide and narrow, and prints what it shows as JSON.

Usage: browser.py PAGE [FOLDER_FOR_SCREENSHOTS]
"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTHS = {"wide": 1280, "narrow": 375}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SURVEY = """() => {
  const all = selector => [...document.querySelectorAll(selector)];
  const texts = selector => all(selector).map(element => element.textContent.trim());
  return {
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    title: document.querySelector("h1").textContent,
    charts: texts(".charts figcaption"),
    lines: all(".charts figure").map(it => it.querySelectorAll("[stroke-width='2']").length),
    timeline: texts(".timeline text"),
    layers: texts(".layers text"),
    captions: texts(".caption"),
    pictures: all("img").map(picture => picture.naturalWidth),
    drawings: all("svg").filter(it => it.checkVisibility()).map(it => it.clientHeight),
    tags: [...new Set(all("*").map(element => element.localName))],
    elements: all("*").length,
  };
}"""


def main() -> None:
    address = Path(sys.argv[1]).resolve().as_uri()
    program = shutil.which("chromium")
    if program is None:
        sys.exit("chromium is not on the PATH")
    views, requests, errors = {}, set(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: errors.append(message.text))
        for name, width in WIDTHS.items():
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(address)
            views[name] = page.evaluate(SURVEY)
            for folder in sys.argv[2:]:
                page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)
    others = [url for url in requests - {address} if not url.startswith("data:")]
    print(json.dumps({**views, "requests": others, "errors": errors}))


if __name__ == "__main__":
    main()
