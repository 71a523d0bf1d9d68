package clients

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/auth/credentials/idtoken"
	"cloud.google.com/go/auth/credentials/impersonate"
	"cloud.google.com/go/compute/metadata"

	"github.com/spez/spez/internal/failure"
)

// TokenFunc returns a token that is valid now.
type TokenFunc = func(context.Context) (string, error)

// findCredentials returns Google's default credentials. On a local stack it takes only a file that was named.
func findCredentials() (*auth.Credentials, error) {
	if Emulated() && os.Getenv("GOOGLE_APPLICATION_CREDENTIALS") == "" {
		return nil, errors.New("it needs Google credentials, which Spez does not look for on a local stack")
	}
	return credentials.DetectDefault(&credentials.DetectOptions{
		Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"},
	})
}

// AccessToken returns the credentials' own tokens.
func AccessToken(creds auth.TokenProvider) TokenFunc {
	return func(ctx context.Context) (string, error) {
		token, err := creds.Token(ctx)
		if err != nil {
			return "", failure.Outage(fmt.Errorf("get a token from Google: %w", err))
		}
		return token.Value, nil
	}
}

// IDToken returns Google ID tokens for an audience. They are those of a service account, if one is named.
// A pod with direct Workload Identity needs one, since its own principal can have no ID token.
func (s *Set) IDToken(audience, serviceAccount string) (TokenFunc, error) {
	if Emulated() {
		return nil, errors.New(
			"webhookAudience needs Google credentials, which Spez does not look for on a local stack: use webhookSecret")
	}
	if serviceAccount != "" {
		caller, err := s.Credentials()
		if err != nil {
			return nil, fmt.Errorf("webhookServiceAccount: %w", err)
		}
		return idTokenOf(serviceAccount, audience, caller, nil)
	}
	const fix = "set webhookServiceAccount, unless Spez runs as a service account"
	creds, err := idtoken.NewCredentials(&idtoken.Options{Audience: audience})
	if err != nil {
		return nil, fmt.Errorf("webhookAudience: %s: %w", fix, err)
	}
	return advise(AccessToken(creds), fix), nil
}

// idTokenOf asks IAM for a service account's ID tokens. A client, if given, must add the caller's credentials itself.
func idTokenOf(serviceAccount, audience string, caller *auth.Credentials, client *http.Client) (TokenFunc, error) {
	creds, err := impersonate.NewIDTokenCredentials(&impersonate.IDTokenOptions{
		TargetPrincipal: serviceAccount, Audience: audience, IncludeEmail: true, Credentials: caller, Client: client,
	})
	if err != nil {
		return nil, fmt.Errorf("webhookServiceAccount: %w", err)
	}
	fix := "this account needs roles/iam.serviceAccountOpenIdTokenCreator on " + serviceAccount
	return advise(AccessToken(creds), fix), nil
}

func advise(get TokenFunc, fix string) TokenFunc {
	return func(ctx context.Context) (string, error) {
		token, err := get(ctx)
		if err != nil {
			return "", fmt.Errorf("%s: %w", fix, err)
		}
		return token, nil
	}
}

// KafkaToken returns the OAUTHBEARER tokens of Google's managed Kafka, for a principal or else that of the credentials.
// Such a token has the three parts of a JWT, with an access token in place of the signature.
func KafkaToken(creds *auth.Credentials, principal string) TokenFunc {
	return func(ctx context.Context) (string, error) {
		token, err := creds.Token(ctx)
		if err != nil {
			return "", fmt.Errorf("get a token from Google: %w", err)
		}
		subject := principal
		if subject == "" {
			if subject, err = principalOf(ctx, creds); err != nil {
				return "", err
			}
		}
		claims, err := json.Marshal(struct {
			Expires  int64  `json:"exp"`
			IssuedAt int64  `json:"iat"`
			Issuer   string `json:"iss"`
			Scope    string `json:"scope"`
			Subject  string `json:"sub"`
		}{token.Expiry.Unix(), time.Now().Unix(), "Google", "kafka", subject})
		encode := base64.RawURLEncoding.EncodeToString
		header := encode([]byte(`{"typ":"JWT","alg":"GOOG_OAUTH2_TOKEN"}`))
		return header + "." + encode(claims) + "." + encode([]byte(token.Value)), err
	}
}

func principalOf(ctx context.Context, creds *auth.Credentials) (principal string, err error) {
	if len(creds.JSON()) == 0 { // they are the metadata server's
		if principal, err = metadata.EmailWithContext(ctx, "default"); err != nil {
			return "", fmt.Errorf("ask the metadata server for this account's name: %w", err)
		}
	} else {
		var file struct {
			Email         string `json:"client_email"`
			Impersonation string `json:"service_account_impersonation_url"`
		}
		_ = json.Unmarshal(creds.JSON(), &file) // the credentials were made from it
		impersonated, _, _ := strings.Cut(path.Base(file.Impersonation), ":")
		principal = cmp.Or(file.Email, impersonated)
	}
	// Unless its ServiceAccount is annotated, GKE gives a pod only the name of its identity pool.
	if !strings.ContainsAny(principal, "@/") {
		return "", failure.Refuse("the Google credentials do not say whose they are: set kafkaUser to that account, " +
			"or on GKE annotate the ServiceAccount with iam.gke.io/return-principal-id-as-email=true")
	}
	return principal, nil
}
