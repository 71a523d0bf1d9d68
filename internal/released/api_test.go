package released

import (
	"bytes"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

const module = "github.com/spez/spez"

func TestGoAPI(t *testing.T) {
	var stderr bytes.Buffer
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-f", "{{.ImportPath}} {{.Name}} {{.Export}}", module+"/...")
	list.Stderr = &stderr
	out, err := list.Output()
	if err != nil {
		t.Fatalf("%v: %s", err, &stderr)
	}
	var offered []string
	for line := range strings.Lines(string(out)) {
		f := strings.SplitN(strings.TrimRight(line, "\r\n"), " ", 3)
		path, name, compiled := f[0], f[1], f[2]
		if name == "main" || compiled == "" || strings.Contains(path, "/internal/") {
			continue
		}
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(compiled) }).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, line := range exported(pkg) {
			if strings.Contains(line, "/internal/") {
				t.Errorf("%s offers a type that users cannot name: %s", name, line)
			}
			offered = append(offered, strings.TrimPrefix(path, strings.TrimSuffix(module, "spez"))+": "+line)
		}
	}
	Check(t, "testdata/api.txt", offered)
}

// parameterName matches a name before a type in a signature. Callers cannot depend on it.
var parameterName = regexp.MustCompile(`(\(|, )\w+ ([^|])`)

// exported describes each exported name, field and method in a line. An interface is
// one line, since a further method would break those who implement it.
func exported(pkg *types.Package) (lines []string) {
	describe := func(t types.Type) string {
		return parameterName.ReplaceAllString(types.TypeString(t, func(p *types.Package) string {
			if strings.Contains(p.Path(), "/internal/") {
				return p.Path()
			}
			return p.Name()
		}), "$1$2")
	}
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch o := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			add("const %s %s = %s", name, describe(o.Type()), o.Val().ExactString())
		case *types.TypeName:
			if s, ok := o.Type().Underlying().(*types.Struct); ok {
				add("type %s struct, comparable: %t", describe(o.Type()), types.Comparable(s))
				for field := range s.Fields() {
					if field.Exported() {
						add("%s.%s %s", name, field.Name(), describe(field.Type()))
					}
				}
			} else {
				add("type %s %s", describe(o.Type()), describe(o.Type().Underlying()))
			}
			for m := range types.NewMethodSet(types.NewPointer(o.Type())).Methods() {
				if m.Obj().Exported() {
					add("%s.%s %s", name, m.Obj().Name(), describe(m.Type()))
				}
			}
		default:
			add("%s %s", name, describe(o.Type()))
		}
	}
	return lines
}
