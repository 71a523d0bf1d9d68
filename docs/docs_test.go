// Package docs holds only the tests of the manual.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// files returns the text of the repository's files that end in suffix, by path.
func files(t *testing.T, suffix string) map[string]string {
	found, root := map[string]string{}, os.DirFS("..")
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if path.Base(name) == "node_modules" {
			return fs.SkipDir
		} else if err != nil || !strings.HasSuffix(name, suffix) {
			return err
		}
		text, err := fs.ReadFile(root, name)
		found[name] = strings.ReplaceAll(string(text), "\r\n", "\n")
		return err
	})
	if err != nil || len(found) == 0 {
		t.Fatalf("found %d files that end in %s: %v", len(found), suffix, err)
	}
	return found
}

// Go in the manual is copied from files that the tests compile, but for its spacing.
func TestGoBlocksAreCompiledCode(t *testing.T) {
	squeeze := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	var sources []string
	for _, text := range files(t, ".go") {
		sources = append(sources, squeeze(text))
	}
	for page, text := range files(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			if !slices.ContainsFunc(sources, func(s string) bool { return strings.Contains(s, squeeze(block[1])) }) {
				t.Errorf("%s has code that is in no Go file:\n%s", page, block[1])
			}
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages := files(t, ".md")
	heading, punctuation := regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	code := regexp.MustCompile("(?s)```.*?```")
	for page, text := range pages {
		text = code.ReplaceAllString(text, "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = path.Join(path.Dir(page), link[1])
			}
			_, err := os.Stat(path.Join("..", target))
			found := anchor == "" || slices.ContainsFunc(heading.FindAllStringSubmatch(pages[target], -1), func(h []string) bool {
				return strings.ReplaceAll(strings.ToLower(punctuation.ReplaceAllString(h[1], "")), " ", "-") == anchor
			})
			if err != nil || !found {
				t.Errorf("%s links to %s#%s, which is not there", page, target, anchor)
			}
		}
	}
}
