import re

from tests.helpers import ROOT


def test_every_script_is_run_by_the_tests_of_its_folder():
    scripts = [
        path.relative_to(ROOT)
        for folder in ("evaluation", "inference")
        for path in (ROOT / folder).rglob("*.py")
        if "\ndef main(" in path.read_text("utf-8")
    ]
    left_out = []
    for script in scripts:
        top, subject = script.parts[:2]
        tests = (ROOT / "tests/scripts" / top / f"test_{subject}.py").read_text("utf-8")
        name = subject if script.stem == "__main__" else script.stem
        if not re.search(rf"tiny_run\(\s*{name}\b|\b{name}\.main\(", tests):
            left_out.append(script)
    assert len(scripts) > 30 and left_out == []
