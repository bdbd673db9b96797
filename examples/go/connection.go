package main

import (
	"cmp"
	"context"
	"log"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// connect returns a connection that retries unary calls, and logs those that still fail.
func connect() (*grpc.ClientConn, error) {
	serviceConfig, err := os.ReadFile("../service-config.json")
	if err != nil {
		return nil, err
	}
	reconnects := backoff.DefaultConfig
	reconnects.MaxDelay = 2 * time.Second
	return grpc.NewClient(cmp.Or(os.Getenv("GANTRY_SERVER"), "127.0.0.1:7440"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(string(serviceConfig)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnects, MinConnectTimeout: 10 * time.Second}),
		// Keepalive notices a connection that has gone silent.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second}),
		grpc.WithUnaryInterceptor(logFailure))
}

// pauseToReconnect returns false if a stream that ended with err is not to be opened again.
func pauseToReconnect(stop context.Context, err error) bool {
	// A proxy's reset shows as Internal.
	passing := []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.Internal}
	if stop.Err() == nil && slices.Contains(passing, status.Code(err)) {
		log.Println("reconnecting:", err)
		time.Sleep(time.Second)
		return stop.Err() == nil
	}
	return false
}

func logFailure(ctx context.Context, method string, request, response any, connection *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, request, response, connection, options...)
	if err != nil {
		log.Println(method, "failed:", err)
	}
	return err
}
