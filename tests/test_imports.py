import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import probode


def test_imports_between_the_parts_flow_one_way():
    root, needs = Path(probode.__file__).parent, defaultdict(set)
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        part = path.relative_to(root).parts[0].removesuffix(".py")
        imported = re.findall(r"^from probode(?:\.| import )(\w+)", path.read_text(encoding="utf-8"), re.M)
        needs[part] |= set(imported) - {part}
    order = list(TopologicalSorter(needs).static_order())  # raises at a cycle
    assert order.index("field") < order.index("stepping") < order.index("filter") < order.index("ivp")
