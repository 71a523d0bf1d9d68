package clients

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/speztest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// behindTLS serves a plain address with TLS, until the test ends.
func behindTLS(t *testing.T, server *tls.Config, address string) string {
	server.NextProtos = []string{"h2"}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", server)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for front, err := listener.Accept(); err == nil; front, err = listener.Accept() {
			back, err := net.Dial("tcp", address)
			if err != nil {
				front.Close()
				continue
			}
			pipe := func(to, from net.Conn) {
				_, _ = io.Copy(to, from)
				to.Close()
			}
			go pipe(front, back)
			go pipe(back, front)
		}
	}()
	return listener.Addr().String()
}

func TestASpannerAtAnotherEndpoint(t *testing.T) {
	env := speztest.New(t, speztest.Config{})
	plain := os.Getenv("SPANNER_EMULATOR_HOST")
	// Without this variable, Google's client would ask the metadata server for its region. An endpoint overrides it.
	t.Setenv("SPANNER_EMULATOR_HOST", "127.0.0.1:1")

	web := httptest.NewTLSServer(nil) // for its certificate, which is its own authority
	web.Close()
	write := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		must(0, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	cert := write("CERTIFICATE", web.Certificate().Raw)
	key := write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey)))
	secure := behindTLS(t, &tls.Config{Certificates: web.TLS.Certificates, ClientAuth: tls.RequireAnyClientCert}, plain)

	for _, to := range []config.Spanner{
		{Endpoint: plain, PlainText: true},
		{Endpoint: secure, CAFile: cert, CertFile: cert, KeyFile: key},
	} {
		cfg, opts := endpointConfig(to)
		client := must(spanner.NewClientWithConfig(t.Context(), env.Spanner.DatabaseName(), cfg, opts...))
		defer client.Close()
		rows := client.Single().Query(t.Context(), spanner.NewStatement("SELECT 1"))
		if err := rows.Do(func(*spanner.Row) error { return nil }); err != nil {
			t.Errorf("a query at %+v: %v", to, err)
		}
		admin := must(database.NewDatabaseAdminClientWithConfig(t.Context(), cfg, opts...))
		defer admin.Close()
		request := &databasepb.GetDatabaseRequest{Name: env.Spanner.DatabaseName()}
		if _, err := admin.GetDatabase(t.Context(), request); err != nil {
			t.Errorf("the admin client at %+v: %v", to, err)
		}
	}
}
