package crosscheck

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goBlock   = regexp.MustCompile("(?s)```go\n(.*?)```")
	localLink = regexp.MustCompile(`\]\(([\w./-]+)[#)]`)
)

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

// Every piece of Go in the docs is quoted from code that is compiled and tested,
// except the README's two whole files, which .ci/install runs.
func TestDocsQuoteRealCodeAndLinkToRealFiles(t *testing.T) {
	root := os.DirFS("../..")
	var tested string
	for _, name := range append(must(fs.Glob(root, "examples/recipes/*.go")), "example_test.go") {
		tested += squeeze(string(must(fs.ReadFile(root, name))))
	}
	var quoted, whole int
	for _, name := range append(must(fs.Glob(root, "docs/*.md")), "README.md") {
		page := string(must(fs.ReadFile(root, name)))
		for _, block := range goBlock.FindAllStringSubmatch(page, -1) {
			if name == "README.md" && strings.HasPrefix(block[1], "package ") {
				whole++
			} else if quoted++; !strings.Contains(tested, squeeze(block[1])) {
				t.Errorf("%s has code that is not tested:\n%s", name, block[1])
			}
		}
		for _, link := range localLink.FindAllStringSubmatch(page, -1) {
			_, err := fs.Stat(root, path.Join(path.Dir(name), link[1]))
			require.NoError(t, err, name)
		}
	}
	assert.Equal(t, 2, whole)
	assert.Positive(t, quoted)
}
