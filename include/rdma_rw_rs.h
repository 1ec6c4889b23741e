/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Binds a consumer of <rdma/rw.h> and <rdma/mr_pool.h> to rdma_rw_rs.ko.
 *
 * Pass it to the compiler with -include, for every file of the module: a context that one
 * implementation set up must never reach the other. Each export has the signature of the
 * kernel function that it is named after.
 *
 * To call both implementations by name, define RDMA_RW_RS_NO_REBIND and include it as usual.
 */
#ifndef RDMA_RW_RS_H
#define RDMA_RW_RS_H

/*
 * Force-included, this file includes nothing, since a consumer may define pr_fmt() and the
 * like before its own includes. The kernel's headers then declare the new names.
 */
#if defined(RDMA_RW_RS_NO_REBIND) || defined(_RDMA_RW_H) || defined(_RDMA_MR_POOL_H)
#include <rdma/rw.h>

extern typeof(rdma_rw_ctx_init) rs_rdma_rw_ctx_init;
extern typeof(rdma_rw_ctx_destroy) rs_rdma_rw_ctx_destroy;
extern typeof(rdma_rw_ctx_init_bvec) rs_rdma_rw_ctx_init_bvec;
extern typeof(rdma_rw_ctx_destroy_bvec) rs_rdma_rw_ctx_destroy_bvec;
extern typeof(rdma_rw_ctx_signature_init) rs_rdma_rw_ctx_signature_init;
extern typeof(rdma_rw_ctx_destroy_signature) rs_rdma_rw_ctx_destroy_signature;
extern typeof(rdma_rw_ctx_wrs) rs_rdma_rw_ctx_wrs;
extern typeof(rdma_rw_ctx_post) rs_rdma_rw_ctx_post;
extern typeof(rdma_rw_mr_factor) rs_rdma_rw_mr_factor;
extern typeof(rdma_rw_max_send_wr) rs_rdma_rw_max_send_wr;
extern typeof(ib_mr_pool_init) rs_ib_mr_pool_init;
extern typeof(ib_mr_pool_get) rs_ib_mr_pool_get;
extern typeof(ib_mr_pool_put) rs_ib_mr_pool_put;
extern typeof(ib_mr_pool_destroy) rs_ib_mr_pool_destroy;
#endif

#ifndef RDMA_RW_RS_NO_REBIND
#define rdma_rw_ctx_init               rs_rdma_rw_ctx_init
#define rdma_rw_ctx_destroy            rs_rdma_rw_ctx_destroy
#define rdma_rw_ctx_init_bvec          rs_rdma_rw_ctx_init_bvec
#define rdma_rw_ctx_destroy_bvec       rs_rdma_rw_ctx_destroy_bvec
#define rdma_rw_ctx_signature_init     rs_rdma_rw_ctx_signature_init
#define rdma_rw_ctx_destroy_signature  rs_rdma_rw_ctx_destroy_signature
#define rdma_rw_ctx_wrs                rs_rdma_rw_ctx_wrs
#define rdma_rw_ctx_post               rs_rdma_rw_ctx_post
#define rdma_rw_mr_factor              rs_rdma_rw_mr_factor
#define rdma_rw_max_send_wr            rs_rdma_rw_max_send_wr
#define ib_mr_pool_init                rs_ib_mr_pool_init
#define ib_mr_pool_get                 rs_ib_mr_pool_get
#define ib_mr_pool_put                 rs_ib_mr_pool_put
#define ib_mr_pool_destroy             rs_ib_mr_pool_destroy
#endif

#endif /* RDMA_RW_RS_H */
