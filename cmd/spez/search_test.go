package main

import (
	"crypto/rand"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/searchtest"
	"github.com/spez/spez/speztest"
)

// behindLogin puts TLS and a password before a server, and returns the variables that lead through them.
func behindLogin(t *testing.T, server *searchtest.Server) []string {
	address, _ := url.Parse(server.URL)
	forward := httputil.NewSingleHostReverseProxy(address)
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "spez" || password != "hunter2" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		forward.ServeHTTP(w, r)
	}))
	var caFile string
	front.TLS, caFile = testTLS(t)
	front.StartTLS()
	t.Cleanup(front.Close)
	return []string{
		"SPEZ_SINK=elasticsearch://" + front.Listener.Addr().String(), "SPEZ_SEARCH_CA_FILE=" + caFile,
		"SPEZ_SEARCH_USER=spez", "SPEZ_SEARCH_PASSWORD=hunter2",
	}
}

func TestLongAnIndexOfOrdersThroughTheCommands(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	server, env := searchtest.Start(t), speztest.New(t, speztest.Config{DDL: []string{manualDDL}})
	prefix := strings.ToLower(rand.Text()) + "-"
	s := &shop{stack: env, cli: newCLI(t, env.Environ()...).with(behindLogin(t, server)...).with(
		"SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database, "SPEZ_SEARCH_PREFIX="+prefix)}
	writeFile(t, s.dir, "spez.conf", `spez.tables.Orders.embed {
		customer { table = Customers, includeColumns = [Name] }
		items { table = OrderItems, embed.product { table = Products, on { ProductID = ID } } }
	}`)
	write := func(table string, row map[string]any) {
		row["Timestamp"] = spanner.CommitTimestamp
		s.apply(spanner.InsertOrUpdateMap(table, row))
	}
	write("Customers", map[string]any{"ID": 1, "Name": "Ada", "Email": "ada@example.com"})
	write("Products", map[string]any{"ID": 1, "Name": "Red kettle"})
	write("Orders", map[string]any{"ID": 7, "CustomerID": 1})
	write("OrderItems", map[string]any{"ID": 7, "Line": 1, "ProductID": 1})

	// The printed command makes an index that will do.
	script := s.ok("setup", "--print")
	_, curl, _ := strings.Cut(script, "\ncurl ")
	curl, _, _ = strings.Cut(curl, "\n")
	shell := exec.Command("sh", "-c", proctest.Need(t, "curl")+" "+curl)
	shell.Env = []string{"SPEZ_SEARCH_PASSWORD=hunter2"}
	if out, err := shell.CombinedOutput(); err != nil || strings.Contains(script, "hunter2") {
		t.Fatalf("%v: %s\n%s", err, out, script)
	}
	s.ok("setup")
	s.ok("doctor")
	wantAll(t, s.with("SPEZ_SEARCH_PASSWORD=wrong").fails(1, "doctor").stdout.String(), "check searchUser")

	run := s.start("run")
	write("Products", map[string]any{"ID": 1, "Name": "Blue teapot"})
	wantAll(t, s.ok("verify"), "1 rows, 0 differ")
	server.Do(t, "POST", prefix+"orders/_refresh", "")
	found := server.Do(t, "GET", prefix+"orders/_search?q=items.product.Name:teapot", "")
	wantAll(t, found, `"_id":"7"`, `"Name":"Ada"`)
	server.Do(t, "PUT", prefix+"orders/_doc/8", `{"ID":8}`)
	wantAll(t, s.ok("verify", "--repair"), "Orders _id=8: extra, repaired")
	wantNone(t, found+run.stop().stderr.String()+s.ok("status"), "ada@example.com", "hunter2")
}
