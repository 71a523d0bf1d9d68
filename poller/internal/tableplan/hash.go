package tableplan

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
)

// sealedTag begins a sealed key. No key of package rowkey begins so.
const sealedTag = 'h'

// HashKey hashes values, and seals the keys of rows whose key columns are hashed.
//
// A row's key goes into its event's ID, a reject's record and a position. The last two must
// lead back to the row, so the key is encrypted and not hashed: with its own HMAC as the
// nonce, which makes equal keys stay equal.
type HashKey struct {
	secret, nonceKey []byte
	block            cipher.Block
	// ID tells keys apart, and does not reveal one. It is empty for the zero HashKey.
	ID string
}

// NewHashKey returns the zero HashKey for an empty secret.
func NewHashKey(secret []byte) HashKey {
	if len(secret) == 0 {
		return HashKey{}
	}
	// Anyone who can write a row learns HMACs under the secret itself, so the other keys come from a hash of it.
	root := sha256.Sum256(append([]byte("spez row keys\x00"), secret...))
	block, _ := aes.NewCipher(mac(root[:], []byte("cipher"))) // the size is right
	return HashKey{secret: bytes.Clone(secret), nonceKey: mac(root[:], []byte("nonce")), block: block, ID: hex.EncodeToString(mac(root[:], []byte("id"))[:4])}
}

func mac(key, data []byte) []byte {
	h := hmac.New(sha256.New, key)
	h.Write(data)
	return h.Sum(nil)
}

// hash returns the HMAC of bytes, or of any other value's text. NULL stays, and an array keeps its shape.
func (k HashKey) hash(c avro.Column, v *structpb.Value) *structpb.Value {
	if list := v.GetListValue(); list != nil {
		hashes := make([]*structpb.Value, len(list.Values))
		for i, element := range list.Values {
			hashes[i] = k.hash(c, element)
		}
		return structpb.NewListValue(&structpb.ListValue{Values: hashes})
	}
	text, ok := wireText(v)
	if !ok {
		return null
	}
	data := []byte(text)
	if base, _ := c.Base(); base == "BYTES" || base == "PROTO" {
		data, _ = base64.StdEncoding.DecodeString(text) // Spanner wrote it
	}
	return structpb.NewStringValue(hex.EncodeToString(mac(k.secret, data)))
}

// Seal returns a key, or any other values of package rowkey, in a form that may be stored. [HashKey.Open] undoes it.
func (k HashKey) Seal(key []byte) []byte {
	if k.block == nil {
		return key
	}
	return k.seal(key)
}

func (k HashKey) seal(key []byte) []byte {
	nonce := mac(k.nonceKey, key)[:aes.BlockSize]
	return append(append([]byte{sealedTag}, nonce...), k.crypt(nonce, key)...)
}

// Open returns a key as it was before it was sealed, or as it is if this HashKey did not seal it.
func (k HashKey) Open(key []byte) []byte {
	if k.block == nil || len(key) <= aes.BlockSize || key[0] != sealedTag {
		return key
	}
	if opened := k.crypt(key[1:][:aes.BlockSize], key[1+aes.BlockSize:]); hmac.Equal(k.seal(opened), key) {
		return opened
	}
	return key
}

func (k HashKey) crypt(nonce, data []byte) []byte {
	out := make([]byte, len(data))
	cipher.NewCTR(k.block, nonce).XORKeyStream(out, data)
	return out
}
