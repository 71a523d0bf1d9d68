package bench

import (
	"cmp"
	"flag"
	"fmt"
	"html"
	"os"
	"slices"
	"strings"
)

var chartFile = flag.String("chart", "", "draw the races that are run into this SVG `file`")

// chart has a group of bars for each race so far. Each group has its own scale.
var chart struct {
	body   strings.Builder
	height int
}

// draw adds a race to the chart, if one is wanted. The first result is Spez's.
func draw(work string, results []result) error {
	if *chartFile == "" {
		return nil
	}
	const line, left, longest, width = 20, 170, 420, 680
	text := func(x int, style, s string) {
		fmt.Fprintf(&chart.body, `<text x="%d" y="%d" %s>%s</text>`+"\n", x, chart.height, style, html.EscapeString(s))
	}
	if chart.height == 0 {
		chart.height = 26
		text(12, `font-size="15" font-weight="bold"`, "Rows or jobs a second, for each core of the client")
	}
	chart.height += line + 10
	text(12, `font-weight="bold"`, work)
	best := slices.MaxFunc(results, func(a, b result) int { return cmp.Compare(a.perCore(), b.perCore()) })
	for i, r := range results {
		chart.height += line
		length, colour := int(longest*r.perCore()/best.perCore()), "#9aa0a6"
		if i == 0 {
			colour = "#1a73e8"
		}
		text(left-8, `text-anchor="end"`, r.name)
		fmt.Fprintf(&chart.body, `<rect x="%d" y="%d" width="%d" height="14" fill="%s"/>`+"\n",
			left, chart.height-12, length, colour)
		text(left+length+6, "", fmt.Sprintf("%.0f,000", r.perCore()/1000))
	}
	const page = `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`
	return os.WriteFile(*chartFile, fmt.Appendf(nil, page, width, chart.height+14, chart.body.String()), 0o666)
}
