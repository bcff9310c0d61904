"""A data analysis as an agent would do it, cell by cell, ending in a chart.

pip install pandas matplotlib
python examples/analyse_sales.py chart.png
"""

import sys
from pathlib import Path

from hutchbox import Sandbox

SALES = """\
month,region,units,price
1,north,120,9.5
1,south,80,11.0
2,north,135,9.5
2,south,95,10.5
3,north,128,9.9
3,south,140,10.0
4,north,150,9.9
4,south,170,10.0
"""

CELLS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.shape",
    "sales['revenue'] = sales.units * sales.price\nsales.groupby('region').revenue.sum()",
    """\
import matplotlib.pyplot as plt
monthly = sales.pivot(index='month', columns='region', values='revenue')
monthly.plot.bar(title='Revenue by month', rot=0)
plt.show()""",
]


def main() -> None:
    chart = Path(sys.argv[1] if len(sys.argv) > 1 else "chart.png")
    with Sandbox() as box:
        box.files.write("sales.csv", SALES)
        for code in CELLS:
            cell = box.run_python(code, timeout=120)
            if cell.error:
                sys.exit(str(cell.error))
            if cell.text:
                print(cell.text)
    chart.write_bytes(next(result.png for result in cell.results if result.png))
    print(f"wrote {chart}")


if __name__ == "__main__":
    main()
