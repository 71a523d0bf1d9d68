package clients

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/auth"
)

type fixedToken struct{}

func (fixedToken) Token(context.Context) (*auth.Token, error) {
	return &auth.Token{Value: "access", Expiry: time.Now().Add(time.Hour)}, nil
}

// redirect sends every request to a server of the test's.
type redirect struct{ to *url.URL }

func (r redirect) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.Scheme, req.URL.Host = r.to.Scheme, r.to.Host
	return new(http.Transport).RoundTrip(req)
}

func TestAServiceAccountsIDTokenComesFromIAM(t *testing.T) {
	iam := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct{ Audience string }
		_ = json.NewDecoder(r.Body).Decode(&request)
		if r.URL.Path != "/v1/projects/-/serviceAccounts/caller@p.example:generateIdToken" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		fmt.Fprintf(w, `{"token":"e30.e30.for %s"}`, request.Audience) // e30 is {} in base64
	}))
	defer iam.Close()
	address, _ := url.Parse(iam.URL)
	caller := auth.NewCredentials(&auth.CredentialsOptions{TokenProvider: fixedToken{}})
	for account, want := range map[string]string{
		"caller@p.example": "e30.e30.for billing", "other@p.example": "roles/iam.serviceAccountOpenIdTokenCreator",
	} {
		get, err := idTokenOf(account, "billing", caller, &http.Client{Transport: redirect{address}})
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(get(t.Context())); !strings.Contains(got, want) {
			t.Errorf("%s: %s", account, got)
		}
	}
}

func TestWhoseCredentialsTheyAre(t *testing.T) {
	var email string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, email) }))
	defer server.Close()
	t.Setenv("GCE_METADATA_HOST", server.Listener.Addr().String())
	for _, c := range []struct{ file, metadata, want string }{
		{file: `{"client_email":"key@p.example"}`, want: "key@p.example"},
		{file: `{"service_account_impersonation_url":"https://iam.example/v1/as@p.example:generateAccessToken"}`,
			want: "as@p.example"},
		{file: `{"type":"authorized_user"}`, want: "set kafkaUser"},
		{metadata: "principal://iam.example/ns/default/sa/spez", want: "principal://iam.example/ns/default/sa/spez"},
		{metadata: "p.svc.id.goog", want: "return-principal-id-as-email"},
	} {
		email = c.metadata
		creds := auth.NewCredentials(&auth.CredentialsOptions{TokenProvider: fixedToken{}, JSON: []byte(c.file)})
		if got := fmt.Sprint(principalOf(t.Context(), creds)); !strings.Contains(got, c.want) {
			t.Errorf("%+v: %s", c, got)
		}
	}
}
